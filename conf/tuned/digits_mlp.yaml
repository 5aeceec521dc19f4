# @package model
scaling: centred
input_noise: true
recipe:
  batch_size: 64
  learning_rate: 5e-3
