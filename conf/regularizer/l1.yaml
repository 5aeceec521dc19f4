l1:
  _target_: surefoot.nn.regularizers.L1
  strength: 1e-5
  layers: all
