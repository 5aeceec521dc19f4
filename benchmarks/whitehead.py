"""Reproduces Figures 1 to 4 of Whitehead (2021) from finished sweeps, and prints their values.

    python -m benchmarks.whitehead OUTPUT_DIRECTORY SWEEP_DIR...

The figures compare stochastic activations with no regularizer, L1, dropout and noise of matched
variance. The sweeps are those in `sweeps/stochastic_*.yaml`. A figure without runs is skipped.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.ensemble import RandomForestRegressor

from surefoot import load, predict_with_uncertainty
from surefoot.data.bundled import Boston
from surefoot.metrics.scores import compute_risk_coverage_curve
from surefoot.report import plotting
from surefoot.report.contents import RunResults
from surefoot.serialization.run_directory import RunDirectory

COLORS = {
    "none": plotting.TEAL,
    "L1": plotting.BLUE,
    "dropout": plotting.INK,
    "stochastic": plotting.ORANGE,
    "matched dropout": plotting.PURPLE,
    "matched Gaussian": plotting.RED,
}
METHODS_BY_DISTRIBUTION = {
    "uniform": "stochastic",
    "bernoulli": "matched dropout",
    "gaussian": "matched Gaussian",
}
LINE_STYLES = {"explicit": "--", "linear": ":"}
KEEP_RATE_EPOCHS = 50  # The length of the runs in the keep-rate sweeps.
MNIST_TEST_ROWS = 10_000
PANEL_HEIGHT = 3.9
LINE_WIDTH = 1.3


def get_method_name(run: RunResults) -> str:
    """Return the key of `COLORS` that describes the run's regularization."""
    regularizers = run.config["regularizer"]
    if regularizers:
        return "L1" if "l1" in regularizers else "dropout"
    return METHODS_BY_DISTRIBUTION.get(run.config["activation"]["distribution"], "none")


def group_by_method(runs: list[RunResults]) -> dict[str, list[RunResults]]:
    """Group the runs by method, in the order of `COLORS`."""
    groups = defaultdict(list)
    for run in runs:
        groups[get_method_name(run)].append(run)
    return {name: groups[name] for name in COLORS if name in groups}


def get_error_curves(runs: list[RunResults]) -> pd.DataFrame:
    """Return the test error rate by epoch, with a column for each member of each run."""
    curves = [
        run.history.pivot(index="epoch", columns="member", values="test_error") for run in runs
    ]
    return pd.concat(curves, axis=1)


def average_final_epochs(curves: pd.DataFrame, epoch_count: int) -> tuple[float, float]:
    """Return the mean over the last fifth of `epoch_count`, and its standard error over seeds."""
    first_epoch = epoch_count - epoch_count // 5 + 1
    means = curves.loc[first_epoch:epoch_count].mean()
    return means.mean(), means.sem()


def plot_keep_rates(panel, runs: list[RunResults]) -> None:
    """Plot the MNIST test errors against dropout's keep rate."""
    series: dict[str, dict[float, tuple[float, float]]] = defaultdict(dict)
    for run in runs:
        dropout = run.config["regularizer"]["dropout"]
        if dropout["input_keep_prob"] == 1:
            label = "dropout, hidden units"
            rate = dropout["keep_prob"]
        else:
            label = "dropout, inputs (hidden 0.5)"
            rate = dropout["input_keep_prob"]
        error_counts = MNIST_TEST_ROWS * get_error_curves([run])
        series[label][rate] = average_final_epochs(error_counts, KEEP_RATE_EPOCHS)

    for label, color in zip(sorted(series), (plotting.BLUE, plotting.INK), strict=False):
        rates = sorted(series[label])
        means, standard_errors = np.array([series[label][rate] for rate in rates]).T
        panel.errorbar(rates, means, standard_errors, fmt="o-", ms=4, color=color, label=label)
        rounded = {rate: round(mean) for rate, mean in zip(rates, means, strict=True)}
        print(f"  {KEEP_RATE_EPOCHS} epochs, {label}: {rounded}")
    panel.set(title=f"By keep rate, at {KEEP_RATE_EPOCHS} epochs", xlabel="keep rate")


def plot_mnist_errors(runs: list[RunResults]) -> Figure:
    """Figure 1. The left panel is omitted if there are no keep-rate sweeps."""
    keep_rate_runs = [run for run in runs if run.history.epoch.max() == KEEP_RATE_EPOCHS]
    long_runs = [run for run in runs if run not in keep_rate_runs]
    figure, panels = plotting.create_panels(2 if keep_rate_runs else 1, PANEL_HEIGHT)
    if keep_rate_runs:
        plot_keep_rates(panels[0], keep_rate_runs)
    for name, group in group_by_method(long_runs).items():
        color = COLORS[name]
        error_counts = MNIST_TEST_ROWS * get_error_curves(group)
        early, early_sem = average_final_epochs(error_counts, KEEP_RATE_EPOCHS)
        final, final_sem = average_final_epochs(error_counts, len(error_counts))
        print(
            f"  {name}: {early:.1f} at {KEEP_RATE_EPOCHS} epochs, "
            f"{final:.1f} ± {final_sem:.1f} at the end"
        )
        smoothed = error_counts.mean(axis=1).rolling(5, min_periods=1).mean()
        panels[-1].plot(smoothed, color=color, label=name, lw=LINE_WIDTH)
        if keep_rate_runs and name in ("none", "stochastic"):
            panels[0].axhline(early, color=color, label=name)
            panels[0].axhspan(early - early_sem, early + early_sem, color=color, alpha=0.2, lw=0)
    panels[-1].set(title="By epoch, five-epoch moving average", xlabel="epoch")
    for panel in panels:
        panel.set(ylabel="MNIST test errors", ylim=(90, 260))
        panel.legend(loc="upper right")
    return figure


def plot_cifar_accuracy(runs: list[RunResults]) -> Figure:
    """Figure 2."""
    figure, (panel,) = plotting.create_panels(1, PANEL_HEIGHT)
    for name, group in group_by_method(runs).items():
        accuracy = 1 - get_error_curves(group)
        mean, standard_error = average_final_epochs(100 * accuracy, len(accuracy))
        smoothed = accuracy.mean(axis=1).rolling(3, min_periods=1).mean()
        print(
            f"  {name}: {mean:.1f} ± {standard_error:.1f}%, "
            f"{smoothed[5]:.1%} at epoch 5, peak {smoothed.max():.1%}"
        )
        panel.plot(smoothed, color=COLORS[name], label=name, lw=LINE_WIDTH)
    panel.set(xlabel="epoch", ylabel="CIFAR-10 test accuracy", ylim=(0.62, None))
    plotting.set_percent_format(panel.yaxis)
    panel.legend(ncols=6, loc="lower center")
    return figure


def get_mean_activations(run: RunResults) -> np.ndarray:
    """Return each unit's mean activation, for all layers."""
    return np.concatenate(list(run.details["mean_activations"].values()))


def plot_activation_histograms(runs: list[RunResults]) -> Figure:
    """Figure 3. Each histogram shows the method's first run."""
    figure, panels = plotting.create_panels(3, 4.2, 2, sharex=True)
    for panel, (name, group) in zip(panels, group_by_method(runs).items(), strict=False):
        means = np.array([get_mean_activations(run) for run in group])  # (runs, units)
        panel.hist(means[0].clip(max=2), np.linspace(0, 2, 41), color=COLORS[name])
        panel.set_ylim(0.7, 1000)
        plotting.set_log_scale(panel.yaxis)
        panel.set(title=f"{name}: mean {means.mean():.3f}", ylabel="units")
        inactive_count = (means < 0.1).sum(1).mean()
        print(f"  {name}: mean activation {means.mean():.3f}, {inactive_count:.0f} units below 0.1")
    figure.supxlabel(
        "a unit's mean activation on test rows (the last bin includes all above 2)", size=9.5
    )
    return figure


def compute_rmse_curve(std: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the RMSE of the k rows with the lowest `std`, for every k."""
    return compute_risk_coverage_curve(-std, residuals**2) ** 0.5


def compute_forest_curve(data: Boston, seed: int) -> np.ndarray:
    """Return the RMSE curve of a random forest, with the standard deviation over its trees."""
    train = data.splits.train
    x = data.inputs[data.splits.test].numpy()
    forest = RandomForestRegressor(100, random_state=seed)
    forest.fit(data.inputs[train], data.targets[train])
    predictions = np.array([tree.predict(x) for tree in forest.estimators_])  # (trees, rows)
    return compute_rmse_curve(predictions.std(0), predictions.mean(0) - data.reveal_test_targets())


def predict_residuals(
    run: RunResults, data: Boston, estimator: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the test residuals and the uncalibrated standard deviations, in the target's unit."""
    ensemble = load(run.directory.path).backend
    member = ensemble.first_member
    torch.manual_seed(run.config["seed"])
    output = predict_with_uncertainty(member.network, data.inputs[data.splits.test], estimator)
    residuals = member.head.decode(output.mean)[:, 0].numpy() - data.reveal_test_targets()
    return residuals, output.std[:, 0].numpy() * ensemble.task.std


def compute_boston_curves(runs: list[RunResults]) -> dict[tuple[str, str], list[np.ndarray]]:
    """Return an RMSE curve per run, by method and uncertainty estimator."""
    data = Boston(Path(), validation=0, calibration=0, split_seed=5).prepare_and_setup()
    curves = defaultdict(list)
    for name, group in group_by_method(runs).items():
        estimators = ["implicit", "explicit", "linear"] if name == "stochastic" else ["implicit"]
        for run in group:
            if name == "none":  # It has no uncertainty estimate, so its curve is constant.
                curves[name, ""].append(np.full(len(data.splits.test), run.metrics["test/rmse"]))
                curves["random forest", ""].append(compute_forest_curve(data, run.config["seed"]))
                continue
            for estimator in estimators:
                residuals, std = predict_residuals(run, data, estimator)
                curves[name, estimator].append(compute_rmse_curve(std, residuals))
                if name == "stochastic" and estimator == "implicit":
                    coverage = np.mean(np.abs(residuals) <= std)
                    print(f"  {coverage:.0%} within one uncalibrated standard deviation")
    return curves


def plot_risk_coverage(runs: list[RunResults]) -> Figure:
    """Figure 4."""
    figure, (panel,) = plotting.create_panels(1, PANEL_HEIGHT)
    for (name, estimator), curves in compute_boston_curves(runs).items():
        label = f"{name}, {estimator}" if estimator else name
        mean = np.mean(curves, 0)
        standard_error = np.std(curves, 0, ddof=1)[-1] / len(curves) ** 0.5
        row_count = len(mean)
        print(
            f"  {label}: RMSE {mean[-1]:.2f} ± {standard_error:.2f}; "
            f"on the most confident half {mean[row_count // 2 - 1]:.2f}"
        )
        color = COLORS.get(name, plotting.BLUE)
        if name == "none":
            panel.plot(1, mean[-1], "o", color=color, label=label, zorder=5)
        else:
            fractions = np.arange(1, row_count + 1) / row_count
            style = LINE_STYLES.get(estimator, "-")
            panel.plot(fractions, mean, style, color=color, label=label, lw=LINE_WIDTH)
    panel.set(xlabel="fraction retained, most confident first", ylabel="Boston test RMSE, $1,000s")
    plotting.set_percent_format(panel.xaxis)
    panel.legend(ncols=3, loc="lower right")
    return figure


# In the paper's order, each with its data set.
FIGURES = [
    (plot_mnist_errors, "mnist"),
    (plot_cifar_accuracy, "cifar10"),
    (plot_activation_histograms, "cifar10"),
    (plot_risk_coverage, "boston"),
]


def main(output_directory: str, *sweep_directories: str) -> None:
    runs_by_dataset = defaultdict(list)
    for directory in sweep_directories:
        for file in sorted(Path(directory).glob("*/metrics.json")):
            run = RunResults.from_directory(RunDirectory(file.parent))
            runs_by_dataset[run.config["dataset"]["name"]].append(run)
    with plotting.use_plot_style():
        for number, (plot_figure, dataset) in enumerate(FIGURES, start=1):
            if runs_by_dataset[dataset]:
                print(f"Figure {number}")
                figure = plot_figure(runs_by_dataset[dataset])
                figure.savefig(Path(output_directory, f"whitehead-{number}.png"), dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
