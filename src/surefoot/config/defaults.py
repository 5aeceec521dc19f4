"""Reads and composes the defaults in `conf/`, for the estimators and other library code."""

import copy
from collections.abc import Mapping
from typing import Any

import yaml

from surefoot.config.checks import check_settings
from surefoot.config.directory import CONFIG_DIRECTORY
from surefoot.config.errors import translate_validation_errors
from surefoot.config.schema import GuaranteeConfig, Settings


def read_config_file(name: str) -> dict[str, Any]:
    """Parse one built-in config file, without composing its defaults list.

    Args:
        name: The path in `conf/` without the suffix, such as "model/custom".

    Returns:
        The file's contents.
    """
    return yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_bytes())


def merge_configs(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two nested dicts recursively, without modifying either.

    Args:
        base: The default values.
        changes: The values that take precedence. A list replaces a list.

    Returns:
        The merged dict.
    """
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            merged[key] = merge_configs(base[key], value)
        else:
            merged[key] = value
    return merged


def compose_table_settings(overrides: Mapping[str, Any]) -> Settings:
    """Compose and validate the settings of `dataset=table`.

    Hydra applies only the overrides that select a config group's file. The others are merged
    afterward, because Hydra's override grammar cannot express every Python object.

    Args:
        overrides: Values by dotted key, as on the command line. A new key may omit the `+` prefix.

    Returns:
        The settings.

    Raises:
        SurefootError: If a key or a value is invalid.
    """
    # Imported here, so that loading a model and predicting do not import Hydra.
    from surefoot.config.composition import compose_settings

    choices = {key: value for key, value in overrides.items() if _is_group_choice(key, value)}
    arguments = [_format_group_choice(key, value) for key, value in choices.items()]
    values = copy.deepcopy(compose_settings(("dataset=table", *arguments)))
    values["dataset"] |= {"path": None, "target": None}  # The data is in memory.
    for key, value in overrides.items():
        if key not in choices:
            values = merge_configs(values, _nest_value(key.lstrip("+"), value))
    with translate_validation_errors():
        settings = Settings.model_validate(complete_custom_sections(values))
    check_settings(settings)
    return settings


def complete_custom_sections(values: dict[str, Any]) -> dict[str, Any]:
    """Add the default keys to each data set or model section that names a user's class.

    Args:
        values: A composed config.

    Returns:
        A copy with the completed sections.
    """
    values = values | {
        group: add_custom_defaults(values[group], group) for group in ("model", "dataset")
    }
    for key in ("second_model", "large_model"):
        if (values["ensemble"] or {}).get(key):
            model = add_custom_defaults(values["ensemble"][key], "model")
            values = merge_configs(values, {"ensemble": {key: model}})
    return values


def add_custom_defaults(section: Any, group: str) -> Any:
    """Complete a section for a user's class with the defaults in `conf/{group}/custom.yaml`.

    Args:
        section: A config section. It is custom if its `name` is "custom" or is missing.
        group: "model" or "dataset".

    Returns:
        The completed section, whose `name` is its class's name. A built-in section is unchanged.
    """
    if not isinstance(section, dict) or section.get("name", "custom") != "custom":
        return section
    name = str(section.get("_target_")).rpartition(".")[2]
    return merge_configs(read_config_file(f"{group}/custom"), section) | {"name": name}


def _is_group_choice(key: str, value: Any) -> bool:
    """Check whether an override selects a file of a config group.

    As in Hydra, a mapping does not: it sets keys of that section. Nor does None, which unsets an
    optional section such as `head`.
    """
    group = key.lstrip("+").partition("@")[0]
    is_group = group in Settings.model_fields and (CONFIG_DIRECTORY / group).is_dir()
    return is_group and value is not None and not isinstance(value, Mapping)


def _format_group_choice(key: str, choice: Any) -> str:
    if isinstance(choice, list | tuple):
        return f"{key}=[{','.join(map(str, choice))}]"
    return f"{key}={choice}"


def _nest_value(dotted_key: str, value: Any) -> dict[str, Any]:
    """Convert the key "a.b" and a value to {"a": {"b": value}}."""
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def _read_default_guarantees() -> GuaranteeConfig:
    defaults = read_config_file("config")
    keys = [key for key in defaults if key in GuaranteeConfig.model_fields]
    return GuaranteeConfig(**{key: defaults[key] for key in keys})


# The defaults of `risk`, `coverage`, `min_confidence`, `max_width` and `costs`.
DEFAULT_GUARANTEES = _read_default_guarantees()
