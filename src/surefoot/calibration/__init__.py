"""Fits prediction sets, prediction intervals and risk bounds on held-out rows. Imports no torch."""
