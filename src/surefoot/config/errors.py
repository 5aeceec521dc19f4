"""Converts pydantic's validation errors to one-line messages that name the config key."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from surefoot.errors import SurefootError


@contextmanager
def translate_validation_errors() -> Iterator[None]:
    """Raise a pydantic `ValidationError` from the block as a `SurefootError`.

    Raises:
        SurefootError: With a message about the first invalid key.
    """
    try:
        yield
    except ValidationError as error:
        raise SurefootError(_describe_validation_error(error)) from None


def _describe_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    # For a union, the location also contains a type's name or a tag. Those are not identifiers.
    segments = [str(segment) for segment in details["loc"]]
    key = ".".join(segment for segment in segments if segment.replace("_", "").isalnum())
    if details["type"] == "missing":
        return f"{key} needs a value."
    if details["type"] == "extra_forbidden":
        return f"{key} is not a setting. See --help."
    requirement = details["msg"].replace("Input should", "it must", 1)
    return f"{key}={details['input']}: {requirement}."
