"""Training time by default, against the same job with an empty callback.

    make bench BENCH=callbacks

A callback disables whole-epoch steps, so that each batch is a step of Lightning's loop.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.fitting import ACCURACY, train_and_score
from benchmarks.timing import MODEL, Comparison, compare_timings, time_alternately

JOBS = {
    "The default job, on digits": [],
    "3 epochs of `dataset=mnist`": ["dataset=mnist", "trainer.max_epochs=3"],
}
EMPTY_CALLBACK = "+callbacks._target_=pytorch_lightning.Callback"


def run_comparisons() -> Iterator[Comparison]:
    for task, overrides in JOBS.items():
        run_job = partial(train_and_score, "trainer=cpu", *overrides)
        functions = {MODEL: run_job, "With an empty callback": partial(run_job, EMPTY_CALLBACK)}
        yield compare_timings(task, time_alternately(functions), ACCURACY)
