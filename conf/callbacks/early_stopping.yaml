early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: validation/return
  mode: max
  patience: 3  # validations
