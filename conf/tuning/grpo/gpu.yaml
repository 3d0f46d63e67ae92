envs: 32
learning_rate: 2e-4  # `cloud_language` has a higher one, which is tuned only for a small model on a CPU
