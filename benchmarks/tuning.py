"""The NLL and accuracy of untuned stochastic activations, against dropout tuned by Optuna.

    python -m benchmarks.tuning OUTPUT_DIRECTORY [OVERRIDE...]

It requires the extra `optuna`. The search minimizes the validation NLL over dropout's two rates at
seed 0. The best rates after 10 and after 30 trials, and the stochastic activations, then train on
five other seeds.
"""

import sys
from pathlib import Path

from surefoot.cli import main as run_cli
from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

SWEEP_CONFIGS = Path(__file__).parents[1] / "sweeps"
TRIAL_COUNTS = (10, 30)


def select_best_rates(trials: list[RunResults]) -> list[str]:
    """Return the keep probabilities of the trial with the lowest validation NLL, as overrides."""
    best = min(trials, key=lambda run: run.metrics["val/nll"])
    dropout = best.config["regularizer"]["dropout"]
    return [f"regularizer.dropout.{key}={dropout[key]:.3f}" for key in dropout if "keep" in key]


def main(directory: Path, overrides: list[str]) -> None:
    train = ["train", *overrides, "analysis=none", "objective=nll"]
    search = directory / "search"
    run_cli([*train, "-cd", str(SWEEP_CONFIGS), "-cn", "tune_dropout", f"run_dir={search}"])
    trials = [
        RunResults.from_directory(RunDirectory(search / str(index)))
        for index in range(max(TRIAL_COUNTS))
    ]

    methods = {"noise": ["activation=stochastic"]}
    for trial_count in TRIAL_COUNTS:
        rates = select_best_rates(trials[:trial_count])
        print(f"After {trial_count} trials: {' '.join(rates)}")
        dropout = ["regularizer=dropout", *rates]
        if dropout not in methods.values():
            methods[f"dropout{trial_count}"] = dropout
    for name, method_overrides in methods.items():
        run_cli([*train, "-m", *method_overrides, "seed=1,2,3,4,5", f"run_dir={directory / name}"])

    sweeps = [str(directory / name) for name in methods]
    for metric in ("nll", "accuracy"):
        run_cli(["compare", *sweeps, "--metric", metric, "--output", str(directory / metric)])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
