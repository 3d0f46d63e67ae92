stages:
  warm: null
