"""The benchmarks that produce the figures in the docs.

`python -m benchmarks [NAME...]` runs the speed comparisons, which are the modules that define
`run_comparisons`. Each of the other benchmarks runs as `python -m benchmarks.NAME`.
"""
