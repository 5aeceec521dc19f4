"""Reads the result files of a run directory, each on first use."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from surefoot.io.atomic import read_json
from surefoot.io.spreadsheet import read_csv
from surefoot.metrics.outcomes import Outcomes, extract_outcomes
from surefoot.serialization.migrations.results import infer_class_labels
from surefoot.serialization.run_directory import RunDirectory

# A run's title omits these choices of the config groups.
DEFAULT_CHOICES = {"uncertainty": "linear", "ood": "paths"}


@dataclass(frozen=True)
class RunResults:
    """The results of one run.

    Attributes:
        directory: The run directory.
        metrics: The contents of `metrics.json`. They are passed in because that file marks a run
            as finished, and is therefore written after the report.
    """

    directory: RunDirectory
    metrics: dict[str, float]

    @classmethod
    def from_directory(cls, directory: RunDirectory) -> Self:
        """Open a finished run.

        Args:
            directory: A run directory that contains `metrics.json`.

        Returns:
            The results of the run.
        """
        return cls(directory, read_json(directory.metrics))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The resolved config, migrated to the current format."""
        return self.directory.read_config()

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The contents of `provenance.json`: library versions, device and data fingerprints."""
        return read_json(self.directory.provenance)

    @cached_property
    def details(self) -> dict[str, Any]:
        """The contents of `details.json`: the guarantee text, warnings and figure data."""
        return read_json(self.directory.details)

    @cached_property
    def history(self) -> pd.DataFrame:
        """The learning curves, with a row per ensemble member and epoch."""
        return pd.read_csv(self.directory.history)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The prediction table, with a row for each row of `scored_split`."""
        text_columns = ["id", "reason"]
        if self.is_classification:
            text_columns += ["target", "prediction"]
        return read_csv(self.directory.predictions, text_columns)

    @cached_property
    def shifts(self) -> pd.DataFrame:
        """The metrics under each distribution shift. Empty if the run has `shift=none`."""
        file = self.directory.shifts
        return pd.read_csv(file, dtype={"shift": str}) if file.exists() else pd.DataFrame()

    @cached_property
    def classes(self) -> list[str]:
        """The class labels. Empty for a regression."""
        if "classes" in self.details:
            return [label for label, *_ in self.details["classes"]]
        return infer_class_labels(self.predictions) if self.is_classification else []

    @cached_property
    def outcomes(self) -> Outcomes:
        """The per-row arrays from which the metrics of the scored split are computed."""
        return extract_outcomes(self.predictions, self.classes, self.details.get("costs"))

    @property
    def scored_split(self) -> str:
        """The data split that the run reports on: "test", or "validation" if that is empty."""
        return "test" if self.metrics["data/test_rows"] else "validation"

    @property
    def prefix(self) -> str:
        """The prefix of the scored split's keys in `metrics`."""
        return "test/" if self.scored_split == "test" else "val/"

    @cached_property
    def scores(self) -> dict[str, float]:
        """The metrics of the scored split, without their prefix."""
        return self.get_metric_group(self.prefix)

    @property
    def is_classification(self) -> bool:
        """Whether the task is classification, as opposed to regression."""
        return self.config["dataset"]["task"] == "classification"

    @property
    def title(self) -> str:
        """The data set and the main config choices."""
        return format_run_title(self.config)

    def get_metric_group(self, prefix: str) -> dict[str, float]:
        """Select metrics by the start of their key.

        Args:
            prefix: The start of the keys, such as "test/".

        Returns:
            The matching metrics, with `prefix` removed from their keys.
        """
        return {
            key.removeprefix(prefix): value
            for key, value in self.metrics.items()
            if key.startswith(prefix)
        }


def format_run_title(config: dict[str, Any]) -> str:
    """Format the title of a run.

    Args:
        config: The run's resolved config.

    Returns:
        The data set, model and activation, followed by any regularizers, non-default uncertainty
        and OOD methods, and ensemble.
    """
    names = [get_dataset_name(config), config["model"]["name"], config["activation"]["name"]]
    names += list(config["regularizer"])
    for group, default in DEFAULT_CHOICES.items():
        choice = config[group].get("name") or default
        if choice != default:
            names.append(f"{choice} {group}")
    if config["ensemble"]["name"] != "none":
        names.append(f"{config['ensemble']['name']} ensemble")
    return " · ".join(names)


def get_dataset_name(config: dict[str, Any]) -> str:
    """Return the display name of a run's data set.

    Args:
        config: The run's resolved config.

    Returns:
        The last component of `dataset.path` if it is set, and `dataset.name` otherwise.
    """
    dataset = config["dataset"]
    return Path(dataset["path"]).name if dataset.get("path") else dataset["name"]


def flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """Flatten a nested config.

    Args:
        config: The nested config.

    Returns:
        The values by dotted key, as the keys are written on the command line.
    """
    return pd.json_normalize([config]).astype(object).iloc[0].to_dict()
