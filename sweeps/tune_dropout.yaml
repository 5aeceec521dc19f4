# Tunes dropout's two keep probabilities with Optuna, as a baseline for stochastic activations.
#   pip install ".[optuna]"
#   python run.py -cd sweeps -cn tune_dropout dataset=mnist
defaults:
  - config
  - override regularizer: dropout
  - override hydra/sweeper: optuna
  - _self_

objective: nll

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 30
    n_jobs: 1
    sampler:
      seed: 0
    params:
      regularizer.dropout.keep_prob: interval(0.3, 1.0)
      regularizer.dropout.input_keep_prob: interval(0.5, 1.0)
