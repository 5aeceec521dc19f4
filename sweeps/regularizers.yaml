# Compares regularizers with the same network, training recipe, splits and seeds.
# Each runs at a typical strength. Add dataset=... to use other data.
#   python run.py -cd sweeps -cn regularizers
defaults:
  - config
  - _self_

model:
  recipe:
    weight_decay: 0.0
    label_smoothing: 0.0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +method: none,stochastic,dropout,gaussian_dropout,l1_light,l2,weight_decay,max_norm
      seed: 0,1,2,3,4
