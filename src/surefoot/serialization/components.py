"""The stored form of heads, noise distributions, uncertainty estimators and OOD scores.

Each such component is stored as `[stored name, state, origin]`: its class's name in the file, its
attributes, and "surefoot" or a user class's `module:qualname`. Built-in attributes use the keys in
`COMPONENT_SCHEMAS`. Attributes that a user-defined class adds use their Python names.
"""

from collections.abc import Sequence
from typing import Any

from surefoot.errors import SurefootError
from surefoot.serialization.registry import (
    BUILTIN_ORIGIN,
    COMPONENT_SCHEMAS,
    find_classes,
    get_origin,
    get_stored_name,
)


def encode_component(component: object) -> list[Any]:
    """Return the stored form of a component.

    Args:
        component: A head, noise distribution, uncertainty estimator or OOD score.

    Raises:
        TypeError: If the registry lacks a built-in class or one of its attributes.
        SurefootError: If a user-defined attribute has the name of an inherited stored key.
    """
    cls = type(component)
    origin = get_origin(cls)
    attribute_names = _get_attribute_names(cls)
    stored_keys = {name: key for key, name in attribute_names.items()}
    state = {}
    for name, value in vars(component).items():
        if name in stored_keys:
            state[stored_keys[name]] = value
        elif origin == BUILTIN_ORIGIN:
            raise TypeError(f"The attribute {cls.__name__}.{name} has no key in the registry.")
        elif name in attribute_names:
            raise SurefootError(
                f"Cannot save {cls.__name__}.{name}: its base class stores another attribute "
                f"under the key {name!r}. Rename the attribute."
            )
        else:
            state[name] = value
    return [get_stored_name(cls), state, origin]


def decode_component(base: type, stored: Sequence[Any]) -> Any:
    """Restore a component without calling its constructor.

    Args:
        base: The class that the component must derive from.
        stored: The value that `encode_component` returned.

    Returns:
        An instance of a subclass of `base`.

    Raises:
        SurefootError: If the component's class is not imported.
    """
    stored_name, state, origin = stored
    cls: type = find_classes(base, stored_name, origin)[0]
    attribute_names = _get_attribute_names(cls)
    component: Any = object.__new__(cls)
    for key, value in state.items():
        # Not `setattr`, which a frozen dataclass rejects.
        vars(component)[attribute_names.get(key, key)] = value
    return component


def _get_attribute_names(cls: type) -> dict[str, str]:
    """Return the attribute of each stored key that `cls` has or inherits."""
    attribute_names: dict[str, str] = {}
    for schema in COMPONENT_SCHEMAS:
        if issubclass(cls, schema.cls):
            attribute_names.update(schema.attribute_names)
    return attribute_names
