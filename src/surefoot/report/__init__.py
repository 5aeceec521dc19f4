"""Figures, HTML pages and terminal summaries of training runs, comparisons and evaluations."""
