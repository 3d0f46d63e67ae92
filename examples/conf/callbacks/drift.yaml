drift:
  _target_: examples.drift.Drift
  norm: 1
