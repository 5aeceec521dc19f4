# @package _global_
# Gaussian noise with the variance of U(0, 2), on the same layers as the stochastic activations.
activation:
  distribution: gaussian
