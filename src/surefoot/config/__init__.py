"""The config schema, its defaults, and the validation of key combinations. Imports no torch."""
