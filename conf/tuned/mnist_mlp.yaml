# @package model
hidden: [800, 800]
scaling: centred
input_noise: true
recipe:
  epochs: 60
  batch_size: 256
  optimizer: nesterov
  learning_rate: 0.3
  weight_decay: 5e-5
  label_smoothing: 0.02
  checkpoint: last
