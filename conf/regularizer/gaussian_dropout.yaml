gaussian_dropout:
  _target_: surefoot.nn.regularizers.GaussianDropout
  keep_prob: 0.5
  input_keep_prob: null # 0.8 if model.input_noise, else 1.
