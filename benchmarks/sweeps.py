"""The time of a sweep of 12 default jobs, against a separate process for each job.

    make bench BENCH=sweeps

The sweep runs once sequentially, and once with two jobs at a time.
"""

import tempfile
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from itertools import product

from benchmarks.startup import run_python
from benchmarks.timing import Comparison, time_alternately

ACTIVATIONS = ("relu", "stochastic")
SEEDS = ("0", "1", "2", "3", "4", "5")
SWEEP = f"-m surefoot train -m activation={','.join(ACTIVATIONS)} seed={','.join(SEEDS)}"
SWEEPS = {
    "A sweep of 12 digits jobs": SWEEP,
    "The same, two jobs at a time": f"{SWEEP} hydra/launcher=joblib hydra.launcher.n_jobs=2",
}
BASELINE = "12 separate runs"


def run_jobs_separately() -> None:
    for activation, seed in product(ACTIVATIONS, SEEDS):
        run_python(f"-m surefoot train activation={activation} seed={seed}", "Report")


def run_comparisons() -> Iterator[Comparison]:
    functions = {
        task: partial(run_python, command, "Significance test") for task, command in SWEEPS.items()
    }
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        timings = time_alternately(functions | {BASELINE: run_jobs_separately}, round_count=1)
    for task in SWEEPS:
        yield Comparison(task, timings[task].seconds, BASELINE, timings[BASELINE].seconds)
