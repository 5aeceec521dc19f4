# @package model
hidden: [800, 800]
input_noise: true
recipe:
  batch_size: 256
  learning_rate: 1e-3
