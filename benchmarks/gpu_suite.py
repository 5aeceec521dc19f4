"""Runs the tests and every GPU benchmark, in parts of under ten minutes, and prints the tables.

    make gpu [PART=NAME] [ARGS=--toy]

`cascade` and `wide_resnet` measure speed against the reference script, and the last three parts
measure CIFAR-10 accuracy. Each part stores its results in outputs/gpu, so the parts can run
separately. An interrupted training run resumes when its part runs again.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.timing import (
    TABLE_HEADER,
    UNEQUAL_QUALITY_MESSAGE,
    Comparison,
    format_duration,
    format_row,
)

PART_TIMEOUT_S = 570
TERMINATION_TIMEOUT_S = 20  # From SIGTERM to SIGKILL.
TABLE_HEADERS = {"comparisons": TABLE_HEADER, "results": "| Run | Result |\n|---|---|"}
DINOV2_OVERRIDES = [
    "model.backbone.name=vit_base_patch14_dinov2.lvd142m",
    "model.backbone.image_size=196",
    "model.recipe.backbone_rate=0.005",
    "model.recipe.epochs=3",
]
TOY_OVERRIDES = [
    "dataset.keep=0.01",
    "trainer.max_epochs=1",
    "model.backbone.name=resnet18.a1_in1k",
    "model.backbone.image_size=32",
]
ALGORITHM3_MODELS = {
    "large_original": "original WRN",
    "large_bad": "bad-path WRN",
    "average": "their average",
}


@dataclass(frozen=True)
class Options:
    is_toy: bool
    algorithm3_epochs: int
    mnist_epochs: int

    @property
    def output_directory(self) -> Path:
        return Path("outputs", "gpu-toy" if self.is_toy else "gpu")


@dataclass(frozen=True)
class Result:
    """A table row for a measurement that has no baseline."""

    label: str
    description: str

    def __str__(self) -> str:
        return format_row(self.label, self.description)


def run_tests(options: Options) -> Iterator[Result]:
    """Yield the test counts, and then exit with pytest's status."""
    report = options.output_directory / "tests.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}"]
    if options.is_toy:
        command.append("tests/test_hardware.py")
    else:
        command += ["--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile"]
    exit_status = subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"})

    counts = ElementTree.parse(report).find("testsuite").attrib
    failed = int(counts["failures"]) + int(counts["errors"])
    skipped = int(counts["skipped"])
    passed = int(counts["tests"]) - failed - skipped
    yield Result("The tests", f"{passed} passed, {failed} failed, {skipped} skipped")
    sys.exit(exit_status)


def run_cascade(options: Options) -> Iterator[Comparison]:
    from benchmarks import gpu

    if options.is_toy:
        yield gpu.compare_cascade(gpu.TOY_WORKLOAD)
    else:
        yield gpu.compare_cascade(replace(gpu.FULL_WORKLOAD, mnist_epochs=options.mnist_epochs))


def run_wide_resnet(options: Options) -> Iterator[Comparison]:
    from benchmarks import gpu

    yield from gpu.compare_wide_resnet(gpu.TOY_WORKLOAD if options.is_toy else gpu.FULL_WORKLOAD)


def run_finetune(options: Options) -> Iterator[Result]:
    yield _measure_finetuning("finetune", [], options)


def run_finetune_dinov2(options: Options) -> Iterator[Result]:
    yield _measure_finetuning("finetune_dinov2", DINOV2_OVERRIDES, options)


def run_algorithm3(options: Options) -> Iterator[Result]:
    """Algorithm 3 of Tao (2019), with a smaller routing ensemble to leave time for the WRNs."""
    epochs = options.algorithm3_epochs
    overrides = [
        "experiment=paths_wide_resnet",
        "ensemble.partition=block",
        "ensemble.second_model.recipe.epochs=10",
        f"ensemble.large_model.recipe.epochs={epochs}",
    ]
    if options.is_toy:
        overrides += [
            "ensemble.folds=2",
            "ensemble.second_model.width=2",
            "ensemble.large_model.depth=10",
            "ensemble.large_model.width=1",
        ]
    metrics = _load_or_train(f"algorithm3-{epochs}", overrides, options)
    details = ", ".join(
        f"{label} {metrics[f'ensemble/{key}_accuracy']:.2%}"
        for key, label in ALGORITHM3_MODELS.items()
    )
    yield Result(f"Algorithm 3, WRNs of {epochs} epochs", _describe_accuracy(metrics, details))


PARTS: dict[str, Callable[[Options], Iterator[Comparison | Result]]] = {
    "tests": run_tests,
    "cascade": run_cascade,
    "wide_resnet": run_wide_resnet,
    "finetune": run_finetune,
    "finetune_dinov2": run_finetune_dinov2,
    "algorithm3": run_algorithm3,
}


def _measure_finetuning(name: str, extra_overrides: list[str], options: Options) -> Result:
    overrides = ["model=finetune", "dataset=cifar10", *extra_overrides]
    metrics = _load_or_train(name, overrides, options)
    details = f"{metrics['val/accuracy']:.2%} on validation rows"
    return Result(f"`{' '.join(overrides)}`", _describe_accuracy(metrics, details))


def _describe_accuracy(metrics: dict[str, float], details: str) -> str:
    training_time = format_duration(metrics["time/fit_s"])
    return f"{metrics['test/accuracy']:.2%} ({details}); trained in {training_time}"


def _load_or_train(name: str, overrides: list[str], options: Options) -> dict[str, float]:
    """Return the metrics of the run `name`, which is trained or resumed unless it is finished."""
    run_directory = options.output_directory / name
    metrics_file = run_directory / "metrics.json"
    if not metrics_file.exists():
        command = [sys.executable, "-m", "surefoot", "train", *overrides]
        if options.is_toy:
            command += TOY_OVERRIDES
        subprocess.run([*command, f"run_dir={run_directory}"], check=True)
    return json.loads(metrics_file.read_text())


def describe_machine(options: Options) -> str:
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    description = f"{device}, {os.cpu_count()} cores, torch {torch.__version__}"
    if options.is_toy:
        description += ", with toy sizes and backbones"
    return description


def run_part(name: str, options: Options) -> None:
    """Run a part in this process. Each row is stored at once, so that a timeout keeps it."""
    machine = describe_machine(options)
    rows: dict[str, list[str]] = {table: [] for table in TABLE_HEADERS}
    are_all_valid = True
    for row in PARTS[name](options):
        if isinstance(row, Comparison):
            rows["comparisons"].append(str(row))
            are_all_valid &= row.has_equal_quality
        else:
            rows["results"].append(str(row))
        result_file = options.output_directory / f"{name}.json"
        result_file.write_text(json.dumps({"machine": machine, **rows}))
    if not are_all_valid and not options.is_toy:
        sys.exit(UNEQUAL_QUALITY_MESSAGE)


def run_with_timeout(command: list[str], timeout_s: float) -> str | None:
    """Return "failed", "timed out", or None on success. The command's children are terminated."""
    with subprocess.Popen(command, process_group=0, stdin=subprocess.DEVNULL) as process:
        try:
            return "failed" if process.wait(timeout_s) else None
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(TERMINATION_TIMEOUT_S)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_part_in_subprocess(name: str, options: Options) -> str | None:
    """Run a part with a timeout, and return the result of `run_with_timeout`."""
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        name,
        "--in-process",
        f"--epochs={options.algorithm3_epochs}",
        f"--mnist-epochs={options.mnist_epochs}",
    ]
    if options.is_toy:
        command.append("--toy")
    return run_with_timeout(command, PART_TIMEOUT_S)


def format_tables(directory: Path) -> str:
    """Format the results stored in `directory`, and list the parts that have none."""
    files = {name: directory / f"{name}.json" for name in PARTS}
    stored_parts = [json.loads(file.read_text()) for file in files.values() if file.exists()]
    paragraphs = []
    for table, header in TABLE_HEADERS.items():
        rows = [row for stored in stored_parts for row in stored.get(table, [])]
        if rows:
            paragraphs.append("\n".join([header, *rows]))
    machines = sorted({stored["machine"] for stored in stored_parts})
    if machines:
        paragraphs.append(f"Measured on {' and '.join(machines)}.")
    missing = [name for name, file in files.items() if not file.exists()]
    if missing:
        paragraphs.append(f"Not measured: {', '.join(missing)}.")
    return "\n\n".join(paragraphs)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--epochs", type=int, default=12, help="epochs of Algorithm 3's WRNs")
    parser.add_argument(
        "--mnist-epochs", type=int, default=20, help="epochs of the cascade and of its baseline"
    )
    parser.add_argument("--toy", action="store_true", help="very small sizes, which run on a CPU")
    parser.add_argument("--in-process", action="store_true", help="no subprocess and no timeout")
    parsed = parser.parse_args(arguments)
    unknown = set(parsed.parts) - PARTS.keys()
    if unknown:
        parser.error(f"there is no part {min(unknown)}. Choose from: {', '.join(PARTS)}")
    return parsed


def main(arguments: list[str] | None = None) -> None:
    parsed = parse_arguments(arguments)
    import torch  # After parsing, so that --help is fast.

    if not (parsed.toy or torch.cuda.is_available()):
        sys.exit("error: no CUDA GPU is available. To run the parts on a CPU, add ARGS=--toy.")
    options = Options(parsed.toy, parsed.epochs, parsed.mnist_epochs)
    options.output_directory.mkdir(parents=True, exist_ok=True)

    errors = []
    for name in parsed.parts or PARTS:
        (options.output_directory / f"{name}.json").unlink(missing_ok=True)
        if parsed.in_process:
            run_part(name, options)
            continue
        print(f"== {name}", file=sys.stderr, flush=True)
        failure = run_part_in_subprocess(name, options)
        if failure:
            errors.append(f"{name} {failure}. Run it again with: make gpu PART={name}")
    if not parsed.in_process:
        print(f"\n{format_tables(options.output_directory)}")
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
