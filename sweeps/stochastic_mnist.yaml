# Figure 1 of Whitehead (2021) for all 250 epochs, with two variance-matched controls.
#   python run.py -cd sweeps -cn stochastic_mnist
defaults:
  - config
  - _self_
  - override experiment: stochastic_mnist

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +method: none,dropout,stochastic,matched_dropout,matched_gaussian
      ensemble: average # Trains three seeds together. history.csv has each one's test error.
      ensemble.members: 3
