"""Evaluation metrics for predictions and their uncertainty."""
