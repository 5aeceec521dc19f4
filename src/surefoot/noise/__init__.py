"""Stochastic activations, their noise distributions, and their injection into existing models."""
