# Tunes dropout's two keep probabilities on validation rows. Run from the repository root:
#   wandb sweep sweeps/wandb/dropout_rates.yaml, and then the `wandb agent` command that it prints
project: surefoot # A W&B agent ignores logger.project.
program: run.py
method: bayes
run_cap: 20
metric: { name: val/accuracy, goal: maximize }
parameters:
  regularizer.dropout.keep_prob: { min: 0.3, max: 1.0 }
  regularizer.dropout.input_keep_prob: { min: 0.5, max: 1.0 }
command: ["${env}", python, "${program}", logger=wandb, regularizer=dropout, "${args_no_hyphens}"]
