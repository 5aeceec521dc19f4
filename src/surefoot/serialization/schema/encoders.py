"""The stored column encoders. The keys are the file format, and the dataclasses document them.

`StoredAs` pairs each schema's keys with its dataclass's fields by position, so order matters.
A comment names the field where the key alone is unclear.
"""

from typing import Annotated, Literal

from surefoot.serialization.schema.base import Schema, StoredAs
from surefoot.tabular.dense_encoders import CategoryEncoder, DateEncoder, NumberEncoder
from surefoot.tabular.sparse_encoders import HighCardinalityEncoder, TextEncoder


class _NumberSchema(Schema):
    name: str
    low: float
    high: float
    median: float
    spread: float | None  # scale
    sometimes_missing: bool  # has_missing_indicator
    unit: str = ""
    latest: float | None = None
    clamp_limit: float | None = None
    clips_outliers: bool = False
    kind: Literal["number"] = "number"


class _DateSchema(Schema):
    name: str
    days: Annotated[NumberEncoder, StoredAs(_NumberSchema)]
    cycles: list[float]  # periods
    last_year: int
    zoned: bool | None  # has_time_zone
    trend: bool = True
    kind: Literal["date"] = "date"


class _CategorySchema(Schema):
    name: str
    levels: list[str]  # categories
    folded: bool = False  # is_case_folded
    kind: Literal["category"] = "category"


class _HighCardinalitySchema(Schema):
    category: Annotated[CategoryEncoder, StoredAs(_CategorySchema)]
    ids: int  # vocabulary_size
    open_ended: bool  # allows_unseen
    kind: Literal["many categories"] = "many categories"


class _TextSchema(Schema):
    name: str
    terms: list[int]  # term_hashes
    idf: list[float]
    slots: int  # slot_count: the maximum number of terms per row
    by_characters: bool = False  # uses_character_ngrams
    kind: Literal["text"] = "text"


StoredDenseEncoder = (
    Annotated[NumberEncoder, StoredAs(_NumberSchema)]
    | Annotated[DateEncoder, StoredAs(_DateSchema)]
    | Annotated[CategoryEncoder, StoredAs(_CategorySchema)]
)
StoredSparseEncoder = (
    Annotated[HighCardinalityEncoder, StoredAs(_HighCardinalitySchema)]
    | Annotated[TextEncoder, StoredAs(_TextSchema)]
)
