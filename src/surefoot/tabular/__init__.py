"""Tabular data: file reading, type inference, cleaning, encoding, and duplicate and leakage checks.

`readers` loads a file and `parsing` converts its text to numbers and dates. The result is a
`table.ParsedTable`, which fits the `preprocessor.TablePreprocessor` that encodes rows as features.
"""
