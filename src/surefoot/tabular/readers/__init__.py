"""Readers that load table files and third-party data frames as pandas DataFrames."""
