"""Preprocessors for images, tensors and multi-argument batches, used in training and prediction.

The preprocessor for tables is in `surefoot.tabular`, which does not import torch.
"""
