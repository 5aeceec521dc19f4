"""Runs, sweeps, launchers and experiment tracking for the command line. Start at `run.py`."""
