"""The paths in a run directory. Its files are data: reading them executes no code.

A member is one network of an ensemble, and a stage is a group of members that are trained
together. A member's record contains its outputs, metric history and timings.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from surefoot.serialization.migrations.config import migrate_config

FORMAT_VERSION = 4  # The format version of run directories and saved models.
LOCK_FILE = ".lock"
SWEEP_FILE = "sweep.json"  # Marks a sweep directory, which has a numbered directory per job.
SHARED_FITS_DIRECTORY = ".fits"  # In a running sweep: trained networks that jobs can share.
FAILURE_FILE = "failure.json"  # In the directory of a failed sweep job.


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run's files, which need not exist yet.

    Attributes:
        path: The directory itself.
    """

    path: Path

    @property
    def config(self) -> Path:
        """The resolved config."""
        return self.path / "config.yaml"

    @property
    def provenance(self) -> Path:
        """The format version, environment and data fingerprint of the run."""
        return self.path / "provenance.json"

    @property
    def metrics(self) -> Path:
        """The metrics by name."""
        return self.path / "metrics.json"

    @property
    def predictions(self) -> Path:
        """The predictions for the test rows."""
        return self.path / "predictions.csv"

    @property
    def history(self) -> Path:
        """The training metrics of each epoch."""
        return self.path / "history.csv"

    @property
    def shifts(self) -> Path:
        """The metrics under distribution shift."""
        return self.path / "shifts.csv"

    @property
    def details(self) -> Path:
        """The report's contents other than the metrics and tables."""
        return self.path / "details.json"

    @property
    def report(self) -> Path:
        """The HTML report."""
        return self.path / "report.html"

    @property
    def model(self) -> Path:
        """The directory of the saved model."""
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        """The directory of the Lightning checkpoints."""
        return self.path / "checkpoints"

    @property
    def overrides(self) -> Path:
        """A sweep job's overrides. They are outside its directory, which must start empty."""
        return self.path.parent / ".overrides" / f"{self.path.name}.json"

    def get_member_path(self, stage: str, index: int) -> Path:
        """Return the path of a member's weights and components.

        Args:
            stage: The name of the ensemble stage.
            index: The index of the member in that stage.
        """
        return self.model / get_member_file_name(stage, index)

    def get_record_path(self, stage: str, index: int) -> Path:
        """Return the path of a member's training record.

        Args:
            stage: The name of the ensemble stage.
            index: The index of the member in that stage.
        """
        return self.path / "records" / get_member_file_name(stage, index)

    @property
    def is_finished(self) -> bool:
        """Whether the run completed, which its metrics file marks."""
        return self.metrics.exists()

    def read_config(self) -> dict[str, Any]:
        """Return the saved config in the current format. Interpolations are not resolved."""
        return migrate_config(yaml.safe_load(self.config.read_bytes()))


def get_member_file_name(stage: str, index: int) -> str:
    """Return the file name of a member, which is also that of its record.

    Args:
        stage: The name of the ensemble stage.
        index: The index of the member in that stage.
    """
    return f"{stage}-{index}.safetensors"
