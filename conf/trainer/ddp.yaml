defaults:
  - default

devices: 2 # The number of GPUs, or of CPU processes if there is no GPU.
