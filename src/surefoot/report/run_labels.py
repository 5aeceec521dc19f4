"""Finds the settings that differ between runs, which label them in a comparison.

A *group* is a Hydra config group, such as `model`, and its *choice* is the selected option, such as
`mlp`. A choice *determines* a key of its group if all runs with that choice have the same value.
"""

import json
from collections.abc import Sequence
from typing import Any

from surefoot.io.atomic import read_json
from surefoot.report.contents import flatten_config
from surefoot.serialization.run_directory import RunDirectory

# Values by dotted key. A config group's key, such as "model", has the name of its choice.
Settings = dict[str, Any]

# Runs that differ only in these keys get the same label.
IGNORED_KEY_PREFIXES = (
    "seed",
    "run_dir",
    "data_dir",
    "logger.",
    "ensemble.source",
    "activation.required",
    "objective",
    "metric",
    "shift.",
)
MULTIPLE_CHOICE_GROUPS = ("regularizer", "callbacks")  # Their choices are joined with "+".


def read_swept_overrides(jobs: Sequence[RunDirectory]) -> list[Settings] | None:
    """Read the overrides that a sweep varied, other than the seed.

    Args:
        jobs: The run directories of some or all of a sweep's jobs.

    Returns:
        Each job's overrides, or None unless one sweep recorded the overrides of all the jobs.
    """
    directories = {job.overrides.parent for job in jobs}
    if len(directories) > 1 or not all(job.overrides.exists() for job in jobs):
        return None
    files = directories.pop().glob("*.json")  # Of all the sweep's jobs, not only of `jobs`.
    overrides_by_file = {file: _parse_overrides(read_json(file)) for file in files}
    keys = [key for key in find_varying_keys(list(overrides_by_file.values())) if key != "seed"]
    return [{key: overrides_by_file[job.overrides].get(key) for key in keys} for job in jobs]


def get_varying_settings(configs: Sequence[dict[str, Any]]) -> list[Settings]:
    """Select all the settings that vary among configs.

    Args:
        configs: Resolved run configs.

    Returns:
        Each config's values, with top-level keys first. None marks a key that it does not have.
    """
    settings = [_extract_settings(config) for config in configs]
    keys = sorted(find_varying_keys(settings), key=lambda key: "." in key)
    return [{key: values.get(key) for key in keys} for values in settings]


def get_differing_settings(configs: Sequence[dict[str, Any]]) -> list[Settings]:
    """Select the varying settings, except those that their group's choice determines.

    Keys that vary together are all kept, since any of them may be the cause of a result.

    Args:
        configs: Resolved run configs.

    Returns:
        Each config's values of those settings, by dotted key.
    """
    settings = get_varying_settings(configs)
    keys = [
        key for key in find_varying_keys(settings) if not _find_determining_group(settings, key)
    ]
    return [{key: values[key] for key in keys} for values in settings]


def get_settings_by_choice(configs: Sequence[dict[str, Any]]) -> dict[str, Settings]:
    """Select the varying settings that their group's choice determines.

    Args:
        configs: Resolved run configs.

    Returns:
        The settings by the choice that determines them, such as
        `{"model=mlp": {"model.hidden": "[200,200]"}}`.
    """
    settings = get_varying_settings(configs)
    by_choice: dict[str, Settings] = {}
    for key in find_varying_keys(settings):
        group = _find_determining_group(settings, key)
        if not group or key.endswith("._target_"):  # The choice already names the class.
            continue
        for values in settings:
            if values[key] is not None:
                by_choice.setdefault(f"{group}={values[group]}", {})[key] = values[key]
    return by_choice


def format_settings(settings: Settings) -> str:
    """Format settings as command-line overrides.

    Args:
        settings: Values by key. A key whose value is None is omitted.

    Returns:
        Space-separated `key=value` pairs.
    """
    return " ".join(
        f"{key}={value:.5g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in settings.items()
        if value is not None
    )


def find_varying_keys(settings: Sequence[Settings]) -> list[str]:
    """Find the keys that have more than one value.

    Args:
        settings: The settings of each run. A missing key has the value None.

    Returns:
        The keys in order of first appearance.
    """
    keys = dict.fromkeys(key for values in settings for key in values)
    return [key for key in keys if _count_combinations(settings, key) > 1]


def _find_determining_group(settings: Sequence[Settings], key: str) -> str | None:
    """Return the outermost section of `key` whose choice determines its value, if any."""
    components = key.split(".")
    for depth in range(1, len(components)):
        group = ".".join(components[:depth])
        if _count_combinations(settings, group, key) == _count_combinations(settings, group):
            return group
    return None


def _count_combinations(settings: Sequence[Settings], *keys: str) -> int:
    """Count the distinct combinations of the values of `keys`."""
    return len({tuple(values.get(key) for key in keys) for values in settings})


def _extract_settings(config: dict[str, Any]) -> Settings:
    settings = {
        key.removesuffix(".name"): _to_override_value(value)
        for key, value in flatten_config(config).items()
        if not key.startswith(IGNORED_KEY_PREFIXES)
    }
    for group in MULTIPLE_CHOICE_GROUPS:
        settings[group] = "+".join(config[group]) or "none"
    return settings


def _to_override_value(value: Any) -> Any:
    """Convert None and lists to their command-line syntax."""
    if value is None:
        return "null"
    return str(value).replace(" ", "") if isinstance(value, list) else value


def _parse_overrides(overrides: Sequence[str]) -> Settings:
    settings = {}
    for override in overrides:
        key, _, text = override.lstrip("+").partition("=")
        settings[key] = _parse_value(text)
    return settings


def _parse_value(text: str) -> Any:
    """Parse a number, so that it can be plotted on an axis. Return any other text unchanged."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if type(value) in (int, float) else text
