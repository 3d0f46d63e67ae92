task: easy
