"""Reads text and image files, and writes CSV and other files atomically. Imports no torch."""
