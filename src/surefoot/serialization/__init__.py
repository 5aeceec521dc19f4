"""The stored formats of runs and saved models, and their migrations."""
