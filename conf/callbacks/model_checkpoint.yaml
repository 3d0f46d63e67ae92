# Beside the last checkpoint, keep the best by validation.
model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: validation/return
  mode: max
  save_top_k: 1
