max_norm:
  _target_: surefoot.nn.regularizers.MaxNorm
  limit: 3.0
