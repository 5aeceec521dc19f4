# Figure 1 of Whitehead (2021): varies the keep probability of the inputs, for 50 epochs.
#   python run.py -cd sweeps -cn stochastic_mnist_input_keep
defaults:
  - config
  - _self_
  - override experiment: stochastic_mnist

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.max_epochs: 50
      regularizer: dropout
      regularizer.dropout.input_keep_prob: 0.2,0.35,0.5,0.65,0.8,0.9
      ensemble: average # Trains three seeds together. history.csv has each one's test error.
      ensemble.members: 3
