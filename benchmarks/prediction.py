"""The prediction time of an ensemble with early exit, against averaging all members.

    make bench BENCH=prediction

The ensemble is ten heads on cached CIFAR-10 features.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.fitting import train_model
from benchmarks.timing import MODEL, Comparison, QualityMetric, compare_timings, time_alternately
from surefoot.ensembles.aggregators import Average

SCORE_OOD_BY_TASK = {
    "Early exit: ten members, 10,000 rows of cached features": False,
    "The same, with OOD detection": True,
}


def run_comparisons() -> Iterator[Comparison]:
    model = train_model("dataset=cifar10", "ensemble=average", "analysis=paths", "trainer=cpu")
    targets = model.data.reveal_test_targets()
    features = [model.features[model.data.splits.test]]
    accuracy = QualityMetric(
        "accuracy", ".2%", 0.002, lambda output: np.mean(output.predictions == targets)
    )
    ensembles = {
        MODEL: model.ensemble,
        "Averaging all members": replace(model.ensemble, aggregator=Average()),
    }
    for task, score_ood in SCORE_OOD_BY_TASK.items():
        functions = {
            name: partial(ensemble.compute_output, features, score_ood=score_ood)
            for name, ensemble in ensembles.items()
        }
        yield compare_timings(task, time_alternately(functions, round_count=9), accuracy)
