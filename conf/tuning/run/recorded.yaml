total_steps: 1_000_000
