l2:
  _target_: surefoot.nn.regularizers.L2
  strength: 1e-4
  layers: all
