"""Parsers for the numbers, dates and durations in a table's text columns."""
