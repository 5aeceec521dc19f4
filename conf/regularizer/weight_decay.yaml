weight_decay:
  _target_: surefoot.nn.regularizers.WeightDecay
  strength: 1e-3 # Each step shrinks the weights by this times the learning rate.
