defaults:
  - /schema/simulator@_here_
  - _self_

name: gov
task: ${suit:{simulator:mixed_urgency_medium, language:district_backlog_easy}}
