"""The time and peak memory of every command, and the time of every public function.

    python -m benchmarks.commands

There is no baseline. Each measurement is one process, from start to exit. It requires MNIST,
CIFAR-10 and Unix. This module imports no large library, because a child process inherits its
parent's peak memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import format_duration, format_row
from surefoot.cli.commands import ALARM_EXIT_STATUS

TRAIN_ON_TABLE = "train dataset=table dataset.target=y dataset.path="
OOD_SCORES = "paths,mahalanobis,knn,energy,softmax"
# Later commands use the run directories of earlier ones.
COMMANDS = {
    "`train`, the default job": "train",
    "A sweep of 5 OOD scores on that job": f"train -m ood={OOD_SCORES} run_dir=sweep",
    "`train dataset=mnist`": "train dataset=mnist",
    "`train dataset=cifar10`, with cached features": "train dataset=cifar10",
    "The same with `ensemble=cascade`": "train dataset=cifar10 ensemble=cascade run_dir=cascade",
    "`train` on a 500 × 13 table": f"{TRAIN_ON_TABLE}500.csv",
    "`train` on a 200,000 × 13 table": f"{TRAIN_ON_TABLE}200000.csv run_dir=table200000",
    "`train` on a 1,000,000 × 13 table": f"{TRAIN_ON_TABLE}1000000.csv",
    "`train` on a 3,000 × 1,501 table": f"{TRAIN_ON_TABLE}wide.csv",
    "`train` on 300 images": (
        "train dataset=image_folder dataset.path=photos data_dir=new run_dir=images"
    ),
    "`predict` on 500 rows": "predict table200000 500.csv --overwrite",
    "`predict` on 1,000,000 rows": "predict table200000 1000000.csv --overwrite",
    "`predict` on 50,000 rows of a workbook": "predict table200000 50000.xlsx --overwrite",
    "`predict` on 30 images": "predict images photos/cat --overwrite",
    "`evaluate` on 500 rows": "evaluate table200000 500.csv",
    "`evaluate` on 200,000 rows": "evaluate table200000 200000.csv",
    "`recalibrate` on 500 rows": "recalibrate table200000 500.csv",
    "`recalibrate` on 200,000 rows": "recalibrate table200000 200000.csv",
    "`compare` of 2 runs": "compare sweep/0 sweep/1",
    "`compare` of 5 runs": "compare sweep",
    "`resume` of a finished sweep": "resume sweep",
}
ROWS_FORMAT = "{:,} rows"
# For each name in `api_calls.CALL_FACTORIES`: its label, the format of its size, and two sizes.
CALLS = {
    "classifier_fit": ("`SurefootClassifier.fit`", ROWS_FORMAT, (300, 100_000)),
    "regressor_fit": ("`SurefootRegressor.fit`", ROWS_FORMAT, (300, 100_000)),
    "load": ("`load`", "{} members", (8, 10)),
    "predict": ("`predict` and `assess`", ROWS_FORMAT, (10, 500_000)),
    "predict_proba": ("`predict_proba`", ROWS_FORMAT, (10, 500_000)),
    "explain": ("`explain`", ROWS_FORMAT, (10, 2_000)),
    "evaluate": ("`evaluate`", ROWS_FORMAT, (300, 300_000)),
    "recalibrate": ("`recalibrate`", ROWS_FORMAT, (300, 300_000)),
    "noise_layer": ("`StochasticActivation`", "{:,} units", (1_000, 100_000_000)),
    "add_noise": ("`add_noise`, then `remove_noise`", "ResNet-{}", (18, 152)),
    "uncertainty": ("`predict_with_uncertainty`", ROWS_FORMAT, (10, 200_000)),
    "paths_fit": ("`ClusterPaths.fit`", ROWS_FORMAT, (500, 500_000)),
    "paths_predict": ("`ClusterPaths.predict`", ROWS_FORMAT, (10, 500_000)),
    "calibrate": ("`calibrate`", ROWS_FORMAT, (200, 200_000)),
    "callback": ("`ClusterPathCallback`", ROWS_FORMAT, (500, 100_000)),
}


class ProcessResult(NamedTuple):
    seconds: float
    peak_gigabytes: float
    output: str


def measure_process(arguments: str) -> ProcessResult:
    """Run Python with the space-separated `arguments`, and exit if it fails."""
    start = time.perf_counter()
    command = [sys.executable, *arguments.split()]
    process = subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, ALARM_EXIT_STATUS):
        sys.exit(f"{arguments} failed:\n{output}")
    return ProcessResult(time.perf_counter() - start, usage.ru_maxrss / 2**20, output)


def time_commands() -> None:
    print("| Command | Time | Peak memory |\n|---|---|---|")
    for label, command in COMMANDS.items():
        result = measure_process(f"-m surefoot {command}")
        memory = f"{result.peak_gigabytes:.1f} GB"
        print(format_row(label, format_duration(result.seconds), memory), flush=True)


def time_calls() -> None:
    print("\n| Function | Inputs | Call time | Process time |\n|---|---|---|---|")
    for name, (label, size_format, sizes) in CALLS.items():
        results = [measure_process(f"-m benchmarks.api_calls {name} {size}") for size in sizes]
        call_seconds = [float(result.output.split()[-1]) for result in results]
        inputs = "; ".join(size_format.format(size) for size in sizes)
        call_times = "; ".join(format_duration(seconds) for seconds in call_seconds)
        process_times = "; ".join(format_duration(result.seconds) for result in results)
        print(format_row(label, inputs, call_times, process_times), flush=True)


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        measure_process("-m benchmarks.input_files")
        time_commands()
        time_calls()


if __name__ == "__main__":
    main()
