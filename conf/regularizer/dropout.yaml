dropout:
  _target_: surefoot.nn.regularizers.Dropout
  keep_prob: 0.5
  input_keep_prob: null # null: 0.8 if model.input_noise is true, otherwise 1.
