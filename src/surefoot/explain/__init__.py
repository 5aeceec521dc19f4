"""Explanations of predictions: Shapley values, feature importances and nearest neighbors."""
