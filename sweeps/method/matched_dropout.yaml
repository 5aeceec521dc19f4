# @package _global_
# Dropout with the variance of U(0, 2), in the same places.
activation:
  distribution: bernoulli
