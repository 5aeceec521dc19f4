"""The stored calibrations. The keys are the file format, and the dataclasses document them.

`StoredAs` pairs each schema's keys with its dataclass's fields by position, so order matters.
A comment names the field where the key alone is unclear.
"""

from typing import Annotated, Literal

from pydantic import Field

from surefoot.calibration.classification import ClassificationCalibration
from surefoot.calibration.ood_threshold import OODDetector
from surefoot.calibration.prediction_sets import PredictionSets
from surefoot.calibration.regression import RegressionCalibration
from surefoot.calibration.risk_control import RiskBound
from surefoot.calibration.scaling import StdScaling
from surefoot.serialization.schema.base import Schema, StoredAs


class _OODDetectorSchema(Schema):
    medians: list[float]
    units: list[float]
    limit: float  # threshold
    origins: list[float] | None = None
    scales: list[float] | None = None


class _PredictionSetsSchema(Schema):
    coverage: float
    quantiles: list[float]
    promises: list[Literal["own", "shared", "none"]]  # coverage_scopes
    rows: list[int]  # row_counts
    overall: bool  # has_marginal_coverage
    unseen: float  # unseen_rate
    pooled_classes: list[int] = Field(default_factory=list)


class _RiskBoundSchema(Schema):
    threshold: float
    bound: float
    risk: float
    rows: int  # row_count
    rows_needed: int | None  # required_row_count


class _ClassificationSchema(Schema):
    detector: Annotated[OODDetector, StoredAs(_OODDetectorSchema)]
    temperature: float
    label_sets: Annotated[PredictionSets, StoredAs(_PredictionSetsSchema)]
    certificate: Annotated[RiskBound, StoredAs(_RiskBoundSchema)]
    min_confidence: float
    costs: list[float] | None
    by_class: bool = True  # is_class_conditional
    biases: list[float] | None = None
    kind: Literal["labels"] = "labels"


class _StdScalingSchema(Schema):
    floor: float = 0.0
    gain: float = 1.0


class _RegressionSchema(Schema):
    detector: Annotated[OODDetector, StoredAs(_OODDetectorSchema)]
    scale: Annotated[StdScaling, StoredAs(_StdScalingSchema)]
    coverage: float
    quantile: float
    max_width: float | None
    rows: int  # row_count
    out_of_fold: bool
    from_quantiles: bool = False  # uses_quantiles
    kind: Literal["values"] = "values"


StoredCalibration = (
    Annotated[ClassificationCalibration, StoredAs(_ClassificationSchema)]
    | Annotated[RegressionCalibration, StoredAs(_RegressionSchema)]
)
