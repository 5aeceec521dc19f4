defaults:
  - stochastic
  - _self_

distribution: auto # Uniform noise, unless a noise regularizer such as dropout replaces it.
