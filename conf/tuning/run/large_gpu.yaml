total_steps: 51_200
