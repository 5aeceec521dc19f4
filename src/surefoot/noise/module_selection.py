"""Selects the submodules that are candidates for noise, by their qualified names."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

# Each module's qualified names. It has several if it is registered more than once.
type ModuleNames = dict[nn.Module, list[str]]

_MAX_SUGGESTED_NAMES = 30


def collect_module_names(model: nn.Module) -> ModuleNames:
    """Return all qualified names of each submodule.

    Args:
        model: The root module, which is not included.
    """
    module_names: ModuleNames = {}
    for name, module in model.named_modules(remove_duplicate=False):
        module_names.setdefault(module, []).append(name)
    del module_names[model]
    return module_names


def flatten_names(module_names: ModuleNames) -> list[str]:
    """Return the names of all modules in one list.

    Args:
        module_names: The qualified names of each module, such as ["layer1.relu"].
    """
    return [name for names in module_names.values() for name in names]


def select_by_patterns(module_names: ModuleNames, patterns: Sequence[str]) -> ModuleNames:
    """Select the names that match a glob pattern.

    Args:
        module_names: The modules to select from.
        patterns: Case-sensitive `fnmatch` patterns.

    Returns:
        The modules that match, each with its matching names only.

    Raises:
        ValueError: If a pattern matches no name.
    """
    all_names = flatten_names(module_names)
    matching_names: set[str] = set()
    for pattern in patterns:
        matches = [name for name in all_names if fnmatchcase(name, pattern)]
        if not matches:
            suggestions = format_names(all_names, _MAX_SUGGESTED_NAMES)
            raise ValueError(f"{pattern!r} matches none of the modules {suggestions}")
        matching_names.update(matches)
    return _filter_names(module_names, matching_names)


def exclude_nested(candidates: ModuleNames, noise_layer_names: Sequence[str]) -> ModuleNames:
    """Drop the candidates whose wrapping would nest one noise layer inside another.

    Args:
        candidates: The modules to wrap.
        noise_layer_names: The names of the model's existing `StochasticActivation` modules.

    Returns:
        The candidates, except those that are a noise layer, contain one or are inside one. Of
        the rest, any that is inside another is dropped too.
    """
    noise_free_names = [
        name
        for name in flatten_names(candidates)
        if not any(_are_nested_or_equal(name, other) for other in noise_layer_names)
    ]
    outermost_names = {
        name
        for name in noise_free_names
        if not any(_is_descendant(name, other) for other in noise_free_names)
    }
    return _filter_names(candidates, outermost_names)


def format_names(names: Sequence[str], max_count: int = 4) -> str:
    """Return a comma-separated list for a message, such as "a, b and 3 more".

    Args:
        names: The module names.
        max_count: The maximum number of names to list. The others are only counted.
    """
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


def _filter_names(module_names: ModuleNames, allowed_names: Collection[str]) -> ModuleNames:
    """Keep only `allowed_names`, and only the modules that have one of them."""
    filtered = {}
    for module, names in module_names.items():
        remaining_names = [name for name in names if name in allowed_names]
        if remaining_names:
            filtered[module] = remaining_names
    return filtered


def _is_descendant(name: str, ancestor_name: str) -> bool:
    return name.startswith(f"{ancestor_name}.")


def _are_nested_or_equal(first: str, second: str) -> bool:
    return first == second or _is_descendant(first, second) or _is_descendant(second, first)
