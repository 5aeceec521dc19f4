"""Pretrained timm image models: weight loading, feature extraction and caching, and speedups."""
