# A custom nn.Module or LightningModule. Additional keys are passed to its constructor.
# These defaults also apply to any config file of this group that has no `name`.
_target_: ???
name: custom
scaling: null # null: none with a custom LightningDataModule, otherwise standard.
input_noise: false
recipe: # A LightningModule has its own optimizer, and uses only epochs, min_steps and batch_size.
  epochs: 20
  min_steps: 1000
  batch_size: 128
  optimizer: adam
  learning_rate: 3e-3
  weight_decay: 0.0
  label_smoothing: 0.0
  schedule: linear
  checkpoint: loss
