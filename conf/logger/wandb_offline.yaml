defaults:
  - wandb

name: wandb_offline
