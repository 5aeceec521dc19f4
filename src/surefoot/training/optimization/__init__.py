"""Optimizers, schedules, weight regularization, and fast paths for small training steps."""
