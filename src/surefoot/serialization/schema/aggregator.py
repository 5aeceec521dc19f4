"""The stored rules that combine an ensemble's outputs: averaging, or Tao's cascade voting.

`StoredAs` pairs each schema's keys with its dataclass's fields by position, so order matters.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from surefoot.ensembles.aggregators import Average, Cascade
from surefoot.serialization.schema.base import Schema, StoredAs


class _AverageSchema(Schema):
    exits: Sequence[float] = ()  # The early-exit thresholds after 1, 2, ... ensemble members.
    kind: Literal["average"] = "average"


class _CascadeSchema(Schema):
    stages: int  # The number of groups of ensemble members that vote in turn.
    kind: Literal["cascade"] = "cascade"


StoredAggregator = (
    Annotated[Average, StoredAs(_AverageSchema)] | Annotated[Cascade, StoredAs(_CascadeSchema)]
)
