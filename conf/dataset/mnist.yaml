_target_: surefoot.data.mnist.MNIST
name: mnist
kind: images
task: classification
validation: 0.05
calibration: 0.025
keep: 1.0
split_seed: 0
