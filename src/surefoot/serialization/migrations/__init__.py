"""Converts data of earlier formats, so that all other code reads only the current format."""
