task: district_backlog_easy
