stages:
  warm: null
model:
  view: null
