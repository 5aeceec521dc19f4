"""Combines the outputs of an ensemble's networks: averaging, early exit and voting."""
