_target_: surefoot.training.networks.TransferModule
name: transfer
backbone:
  name: vit_small_patch14_dinov2.lvd142m # Any timm model.
  image_size: 98
  features: pooled
  positions: published # Resize DINOv2's position embeddings as published. timm smooths them first.
  # Two approximations that speed up standard vision transformers, at a small cost in accuracy.
  int8: true # Dynamic 8-bit quantization, on x86 CPUs.
  merge: 0.15 # Token merging: the fraction of tokens that each block in the second half merges.
  weights: null # A local weights file. null downloads the pretrained weights.
hidden: [256, 256, 256]
scaling: standard
input_noise: true
recipe:
  epochs: 20
  min_steps: 500
  batch_size: 512
  optimizer: adam
  learning_rate: 3e-3
  weight_decay: 0.0
  label_smoothing: 0.0
  schedule: linear
  checkpoint: loss
