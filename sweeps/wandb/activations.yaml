# Compares three activations over five seeds. Run from the repository root:
#   wandb sweep sweeps/wandb/activations.yaml, and then the `wandb agent` command that it prints
project: surefoot # A W&B agent ignores logger.project.
program: run.py
method: grid
metric: { name: val/accuracy, goal: maximize }
parameters:
  activation: { values: [stochastic, relu, sigmoid] }
  seed: { values: [0, 1, 2, 3, 4] }
command: ["${env}", python, "${program}", logger=wandb, "${args_no_hyphens}"]
