"""Binds a runtime dataclass to the schema of its stored form."""

from dataclasses import Field, dataclass, fields
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler
from pydantic_core import CoreSchema, PydanticSerializationUnexpectedValue, core_schema

DISCRIMINATOR_KEY = "kind"


class Schema(BaseModel):
    """The base class of the schemas. Non-finite floats are stored as strings, as JSON has none."""

    # `defer_build` compiles one validator for the whole manifest instead of one per schema.
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)


@dataclass(frozen=True)
class StoredAs:
    """Makes pydantic read and write `Annotated[SomeDataclass, StoredAs(schema)]` through `schema`.

    The schema's keys correspond to the dataclass's fields by position, so their names may differ.
    The order of the fields must match, which `tests/serialization/test_manifest.py` checks.
    Type tags are not paired: the schema's `kind` key, and a dataclass field of one constant value.

    Attributes:
        schema: Declares the stored keys, in the order of the dataclass's fields.
    """

    schema: type[Schema]

    def __get_pydantic_core_schema__(
        self, runtime_class: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        keys = [key for key in self.schema.model_fields if key != DISCRIMINATOR_KEY]
        attributes = [field.name for field in fields(runtime_class) if not _is_type_tag(field)]
        if len(keys) != len(attributes):
            raise TypeError(
                f"{self.schema.__name__} has the keys {keys}, but {runtime_class.__name__} has the "
                f"fields {attributes}. Declare one key per field, in the same order."
            )

        def deserialize(value: Any, validate: core_schema.ValidatorFunctionWrapHandler) -> Any:
            if isinstance(value, runtime_class):
                return value
            stored = validate(value)
            return runtime_class(*(getattr(stored, key) for key in keys))

        def serialize(instance: Any) -> Schema:
            if not isinstance(instance, runtime_class):  # A union then tries its next type.
                raise PydanticSerializationUnexpectedValue(f"Expected {runtime_class.__name__}")
            values = [getattr(instance, attribute) for attribute in attributes]
            return self.schema.model_construct(**dict(zip(keys, values, strict=True)))

        stored_schema = handler.generate_schema(self.schema)
        serializer = core_schema.plain_serializer_function_ser_schema(
            serialize, return_schema=stored_schema
        )
        return core_schema.no_info_wrap_validator_function(
            deserialize, stored_schema, serialization=serializer
        )


def _is_type_tag(field: Field[Any]) -> bool:
    return get_origin(field.type) is Literal and len(get_args(field.type)) == 1
