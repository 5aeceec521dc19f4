_target_: surefoot.training.networks.VGGModule
name: vgg
convolutional: true
width: 64
scaling: standard
input_noise: false
recipe:
  epochs: 30
  min_steps: 0
  batch_size: 128
  optimizer: nesterov
  learning_rate: 0.1
  weight_decay: 5e-4
  label_smoothing: 0.0
  schedule: linear
  checkpoint: error
  augment: [crop, flip]
