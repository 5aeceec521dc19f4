"""Imports and instantiates the `_target_` of a config section."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from surefoot.config.schema import ComponentConfig
from surefoot.errors import SurefootError


def instantiate(value: Any, build_target: Callable[[dict[str, Any]], Any]) -> Any:
    """Replace each outermost `_target_` node in a config value with the object that it describes.

    Args:
        value: Nested dicts and lists, or any other value, which is returned unchanged.
        build_target: Builds the object for a dict that has a `_target_` key, including its nested
            arguments. It decides which targets may be imported and called.

    Returns:
        A copy of `value` that contains the built objects.
    """
    if isinstance(value, list):
        return [instantiate(item, build_target) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return build_target(value)
    return {key: instantiate(item, build_target) for key, item in value.items()}


def import_target(component: ComponentConfig) -> Any:
    """Import the object that a `_target_` names.

    Args:
        component: A config section with a `_target_`.

    Returns:
        The class or function.

    Raises:
        SurefootError: If it cannot be imported.
    """
    try:
        return pkgutil.resolve_name(component.class_path)
    except (AttributeError, ImportError, ValueError) as error:
        raise SurefootError(
            f"_target_ names {component.class_path}, which cannot be imported ({error}). "
            "Its module must be installed, or be in the working directory."
        ) from error


def create_component[T](component: ComponentConfig, base: type[T], *args: Any) -> T:
    """Instantiate the class that a `_target_` names.

    Args:
        component: A config section with a `_target_` and its keyword arguments.
        base: The required base class.
        *args: The constructor's positional arguments.

    Returns:
        The instance.

    Raises:
        SurefootError: If the target cannot be imported, is not a subclass of `base`, or does not
            accept the arguments.
    """
    target = import_target(component)
    if not is_subclass(target, base):
        raise SurefootError(
            f"_target_ names {component.class_path}, which is not a subclass of {base.__name__}."
        )
    return call_with_checked_arguments(target, args, component.get_arguments())


def call_with_checked_arguments[T](
    target: Callable[..., T], args: tuple[Any, ...], arguments: dict[str, Any], hint: str = ""
) -> T:
    """Call a class or function with arguments from the config, after checking its signature.

    Args:
        target: The class or function.
        args: The positional arguments.
        arguments: The keyword arguments.
        hint: Text to append to the error message, starting with a space.

    Returns:
        The result of the call.

    Raises:
        SurefootError: If the arguments do not match the signature.
    """
    try:
        inspect.signature(target).bind(*args, **arguments)
    except TypeError as error:
        raise SurefootError(
            f"The settings do not match the parameters of {target.__name__}: {error}.{hint}"
        ) from None
    return target(*args, **arguments)


def is_subclass(value: Any, base: type) -> bool:
    """Check for a subclass. Unlike `issubclass`, it accepts values that are not classes.

    Args:
        value: Any object.
        base: The base class.

    Returns:
        Whether `value` is `base` or a subclass of it.
    """
    return isinstance(value, type) and issubclass(value, base)
