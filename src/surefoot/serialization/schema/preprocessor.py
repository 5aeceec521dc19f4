"""The stored preprocessors. The keys are the file format, and the dataclasses document them.

`StoredAs` pairs each schema's keys with its dataclass's fields by position, so order matters.
A comment names the field where the key alone is unclear.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from surefoot.introspection.batches import BatchParser
from surefoot.preprocessing.arguments import ArgumentSpec, ArgumentsPreprocessor
from surefoot.preprocessing.preprocessors import ImagePreprocessor, TensorPreprocessor
from surefoot.serialization.schema.base import Schema, StoredAs
from surefoot.serialization.schema.encoders import StoredDenseEncoder, StoredSparseEncoder
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.preprocessor import TablePreprocessor


class _ConventionsSchema(Schema):
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None


class _TableSchema(Schema):
    columns: Sequence[StoredDenseEncoder]
    header: Sequence[str]
    target: str
    id_column: str | None = None
    conventions: Annotated[ParsingConventions, StoredAs(_ConventionsSchema)] = ParsingConventions()
    target_unit: str = ""
    sparse: Sequence[StoredSparseEncoder] = ()
    group_columns: Sequence[str] = ()
    na_values: Mapping[str, Sequence[str]] = Field(default_factory=dict)
    kind: Literal["table"] = "table"


class _ImageSchema(Schema):
    shape: tuple[int, int, int]
    kind: Literal["images"] = "images"


class _TensorSchema(Schema):
    shape: tuple[int, ...]
    dtype: Literal["float32", "float64", "uint8", "int32", "int64", "bool"]
    kind: Literal["tensors"] = "tensors"


class _ArgumentSchema(Schema):
    like: Annotated[TensorPreprocessor, StoredAs(_TensorSchema)]  # preprocessor
    free_axes: tuple[int, ...]


class _BatchParserSchema(Schema):
    needed: int  # required_count
    room: int  # max_input_count
    most: int  # positional_count
    names: tuple[str, ...]  # required_names


class _ArgumentsSchema(Schema):
    arguments: dict[str, Annotated[ArgumentSpec, StoredAs(_ArgumentSchema)]]
    reader: Annotated[BatchParser, StoredAs(_BatchParserSchema)]
    kind: Literal["arguments"] = "arguments"


StoredPreprocessor = (
    Annotated[TablePreprocessor, StoredAs(_TableSchema)]
    | Annotated[ImagePreprocessor, StoredAs(_ImageSchema)]
    | Annotated[TensorPreprocessor, StoredAs(_TensorSchema)]
    | Annotated[ArgumentsPreprocessor, StoredAs(_ArgumentsSchema)]
)
