"""The time of short commands, from process start to exit, against importing their libraries.

    make bench BENCH=startup

Each time is the median of five processes.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from functools import partial

from sklearn.datasets import load_breast_cancer

from benchmarks.timing import Comparison, time_alternately

TRAIN = "-m surefoot train dataset=table dataset.path=all.csv dataset.target=target"
# Python's arguments, and a text that the output must contain.
COMMANDS = {
    "help": ("-m surefoot train --help", "Config groups"),
    "config_error": ("-m surefoot train datset=mnist", "no setting"),
    "predict": ("-m surefoot predict run new.csv --overwrite", "100 predictions"),
    "import_torch": ("-c __import__('torch')", ""),
    "train": (TRAIN, "Report"),
    "import_libraries": ("-c __import__('pytorch_lightning'),__import__('sklearn.ensemble')", ""),
}


def run_python(arguments: str, expected_output: str) -> None:
    """Run Python with the space-separated `arguments`, and check its output."""
    process = subprocess.run([sys.executable, *arguments.split()], capture_output=True, text=True)
    output = process.stdout + process.stderr
    if expected_output not in output:
        raise RuntimeError(f"`{arguments}` did not print {expected_output!r}:\n{output}")


def run_comparisons() -> Iterator[Comparison]:
    functions = {name: partial(run_python, *command) for name, command in COMMANDS.items()}
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        table = load_breast_cancer(as_frame=True).frame.head(500)
        table.to_csv("all.csv", index=False)
        table.head(100).to_csv("new.csv", index=False)
        run_python(f"{TRAIN} run_dir=run", "Report")
        timings = time_alternately(functions, round_count=5)

    seconds = {name: timing.seconds for name, timing in timings.items()}
    yield Comparison("`--help`", seconds["help"])
    yield Comparison("Reporting a config error", seconds["config_error"])
    yield Comparison(
        "`surefoot predict` on 100 rows",
        seconds["predict"],
        "Only `import torch`",
        seconds["import_torch"],
    )
    yield Comparison(
        "Training on a 500 × 31 table, with the report",
        seconds["train"],
        "Only importing Lightning and scikit-learn",
        seconds["import_libraries"],
    )
