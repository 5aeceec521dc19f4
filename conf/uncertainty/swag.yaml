_target_: surefoot.uncertainty.SWAG
name: swag
samples: 20
snapshots: 20
steps: 500
batch_size: 128
learning_rate: 0.01
