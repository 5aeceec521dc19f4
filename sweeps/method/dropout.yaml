# @package _global_
# Keep probabilities of 0.5 for hidden units and 0.8 for inputs: the best in Whitehead (2021).
defaults:
  - override /regularizer: dropout
