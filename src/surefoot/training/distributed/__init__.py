"""Data-parallel training under torchrun or SLURM: process groups and BatchNorm handling."""
