defaults:
  - prompts
  - _self_

data: examples/data/tickets.jsonl
rewards: [examples.tickets:closeness]
