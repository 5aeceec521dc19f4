"""Computes the result files of a trained model: metrics, learning curves and report details."""
