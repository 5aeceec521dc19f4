_target_: surefoot.training.networks.MLPModule
name: mlp
hidden: [200, 200]
scaling: standard
input_noise: false # Off by default: noise on a table's columns removes too much information.
recipe:
  epochs: 20
  min_steps: 2500
  batch_size: 128
  optimizer: adam
  learning_rate: 1e-2
  weight_decay: 0.0
  label_smoothing: 0.0
  schedule: linear
  checkpoint: loss
