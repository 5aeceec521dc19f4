"""Times Surefoot and its baselines, checks that their quality is equal, and formats the table."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

MODEL = "Surefoot"  # The key of Surefoot's entry among the timed functions.
TABLE_HEADER = (
    "| Task | Surefoot | Baseline | Quality: Surefoot, baseline | Speedup |\n|---|---|---|---|---|"
)
UNEQUAL_QUALITY_MESSAGE = "A speedup is invalid: no baseline reached the same quality as Surefoot."


class Timing(NamedTuple):
    """The time that a function took, and its return value."""

    seconds: float
    result: Any


@dataclass(frozen=True)
class QualityMetric:
    """A metric on which Surefoot and a baseline must agree for their times to be comparable.

    Attributes:
        name: The label in the table.
        format_spec: The format specification of its values, such as ".1%".
        tolerance: The largest absolute difference that counts as equal quality.
        compute: Maps a timed function's return value to the metric's value.
    """

    name: str
    format_spec: str
    tolerance: float
    compute: Callable[[Any], float] = float


@dataclass(frozen=True)
class Comparison:
    """One row of the table. Without a baseline, it shows only Surefoot's time."""

    task: str
    model_seconds: float
    baseline_name: str = ""
    baseline_seconds: float | None = None
    quality: str = ""
    has_equal_quality: bool = True

    def __str__(self) -> str:
        baseline = ""
        speedup = ""
        if self.baseline_seconds is not None:
            baseline = f"{self.baseline_name}: {format_duration(self.baseline_seconds)}"
            ratio = self.baseline_seconds / self.model_seconds
            speedup = f"**{ratio:.3g}**" if self.has_equal_quality else "invalid"
        model_time = format_duration(self.model_seconds)
        return format_row(self.task, model_time, baseline, self.quality, speedup)


def time_alternately(
    functions: dict[str, Callable[[], Any]], round_count: int = 3
) -> dict[str, Timing]:
    """Return each function's median time and last result.

    The functions alternate, so that a temporary slowdown of the machine affects all of them.
    """
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    results = {}
    for _ in range(round_count):
        for name, function in functions.items():
            start = time.perf_counter()
            results[name] = function()
            seconds[name].append(time.perf_counter() - start)
    return {name: Timing(statistics.median(seconds[name]), results[name]) for name in functions}


def select_timings(timings: dict[str, Timing], names: Iterable[str]) -> dict[str, Timing]:
    return {name: timings[name] for name in names}


def divide_timings(timings: dict[str, Timing], call_count: int) -> dict[str, Timing]:
    """Convert the total times of `call_count` calls to times per call."""
    return {
        name: Timing(timing.seconds / call_count, timing.result) for name, timing in timings.items()
    }


def compare_with_baselines(
    task: str, model: Timing, baselines: dict[str, Timing], metric: QualityMetric
) -> Comparison:
    """Compare with the fastest baseline of equal quality.

    If there is none, the row shows the fastest baseline, and its speedup is invalid.
    """
    model_score = metric.compute(model.result)
    scores = {name: metric.compute(baseline.result) for name, baseline in baselines.items()}
    matching = [name for name in baselines if abs(scores[name] - model_score) <= metric.tolerance]
    fastest = min(matching or baselines, key=lambda name: baselines[name].seconds)
    spec = metric.format_spec
    quality = f"{metric.name} {model_score:{spec}}, {scores[fastest]:{spec}}"
    baseline_seconds = baselines[fastest].seconds
    return Comparison(task, model.seconds, fastest, baseline_seconds, quality, bool(matching))


def compare_timings(task: str, timings: dict[str, Timing], metric: QualityMetric) -> Comparison:
    """Compare `timings[MODEL]` with all other entries, as `compare_with_baselines` does."""
    baselines = {name: timing for name, timing in timings.items() if name != MODEL}
    return compare_with_baselines(task, timings[MODEL], baselines, metric)


def print_comparisons(comparisons: Iterable[Comparison]) -> None:
    """Print each row when it is measured, and then exit with an error if any is invalid."""
    are_all_valid = True
    for comparison in comparisons:
        print(comparison, flush=True)
        if not comparison.has_equal_quality:
            are_all_valid = False
    if not are_all_valid:
        sys.exit(UNEQUAL_QUALITY_MESSAGE)


def format_row(*values: str) -> str:
    """Format a row of a Markdown table."""
    return f"| {' | '.join(values)} |"


def format_duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms"
