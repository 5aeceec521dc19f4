"""Runs a predictor's trained networks with torch. Implements `inference.backend.Backend`."""
