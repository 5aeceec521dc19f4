_target_: surefoot.training.finetune.FineTuneModule
name: finetune
convolutional: true # The input is an image tensor, also for a transformer backbone.
backbone:
  name: resnet18.a1_in1k # Any timm model.
  image_size: 224
  positions: published # Resize DINOv2's position embeddings as published. timm smooths them first.
  weights: null # A local weights file. null downloads the pretrained weights.
scaling: none # The network applies the backbone's own input normalization.
input_noise: false
recipe:
  epochs: 10
  min_steps: 200
  batch_size: 64
  optimizer: adam
  learning_rate: 5e-3 # For the new output layer.
  backbone_rate: auto # Fraction of learning_rate. auto: 0.2 with BatchNorm, otherwise 0.005.
  weight_decay: 0.05
  label_smoothing: 0.0
  schedule: linear
  checkpoint: error
  augment: [crop, flip]
