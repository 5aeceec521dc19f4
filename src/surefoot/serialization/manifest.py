"""The schema of manifest.json. Its field names are the file format, and must not be renamed."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

from surefoot.serialization.schema.aggregator import StoredAggregator
from surefoot.serialization.schema.calibration import StoredCalibration
from surefoot.serialization.schema.preprocessor import StoredPreprocessor
from surefoot.serialization.schema.task import StoredTask

# The pattern excludes path separators, so a manifest cannot name a file outside its directory.
FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.safetensors$")]


class StageEntry(BaseModel):
    """The files of one stage: a group of ensemble members (networks) that share an architecture.

    Attributes:
        name: The stage's name, with which its file names start.
        members: The file of each ensemble member.
        backbone: The file of the backbone that the members share, if they have one.
    """

    name: str
    members: list[FileName]
    backbone: FileName | None


class Manifest(BaseModel):
    """Everything in a saved model except its tensors.

    A `Stored*` field accepts a runtime object or its stored form, and returns the runtime object.

    Attributes:
        format: The version of the file format.
        preprocessor: Converts inputs to features.
        exchangeable: Whether new rows are assumed exchangeable with the calibration rows.
        grouped: Whether calibration used one row from each group of dependent rows.
        calibration_notes: Caveats that accompany the guarantee.
        neighbour_index: The file of the nearest-neighbor index, if the model has one.
        summaries: The file of the drift and explanation statistics. None before format 3.
        task: The classes, or the statistics of the regression target.
        aggregator: Combines the members' outputs.
        calibration: Converts the ensemble's outputs to calibrated predictions.
        stages: The files of each ensemble stage.
        checksums: The XXH3-128 digest of each file.
    """

    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: int
    preprocessor: StoredPreprocessor
    exchangeable: bool
    grouped: bool
    calibration_notes: list[str]
    neighbour_index: FileName | None
    summaries: FileName | None
    task: StoredTask
    aggregator: StoredAggregator
    calibration: StoredCalibration
    stages: list[StageEntry]
    checksums: dict[FileName, str]
