# @package _global_
# Slow, but names the operation in which a NaN first appears.
trainer:
  detect_anomaly: true
  threads: 1
