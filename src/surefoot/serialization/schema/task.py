"""The stored task: a classifier's labels, or a regression target's mean, std and limits.

`StoredAs` pairs the schema's keys with the fields of `Task` by position, so order matters.
"""

import math
from collections.abc import Sequence
from typing import Annotated

from surefoot.serialization.schema.base import Schema, StoredAs
from surefoot.task import Task


class _TaskSchema(Schema):
    classes: Sequence[bool | int | float | str] = ()
    mean: float = 0.0
    std: float = 1.0
    low: float = -math.inf
    high: float = math.inf


StoredTask = Annotated[Task, StoredAs(_TaskSchema)]
