"""Composes command-line overrides into a validated `RunConfig`.

An invalid override raises a one-line `SurefootError`. This module imports no torch, so such an
error appears at once.
"""

import copy
import re
import secrets
from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from platformdirs import user_cache_dir

from surefoot.config.checks import check_settings
from surefoot.config.composition import compose_config, translate_config_errors
from surefoot.config.defaults import add_custom_defaults, complete_custom_sections
from surefoot.config.schema import DatasetConfig, RunConfig
from surefoot.errors import SurefootError

# Keys whose value is free text, such as a path or a column name, which Hydra must not parse.
_TEXT_KEYS = frozenset(
    {
        "data_dir",
        "dataset.decimal",
        "dataset.group",
        "dataset.id",
        "dataset.path",
        "dataset.sheet",
        "dataset.target",
        "dataset.test_path",
        "dataset.time",
        "dataset.weight",
        "ensemble.source",
        "logger.group",
        "model.backbone.weights",
        "run_dir",
        "shift.path",
    }
)
# Keys whose value is a list of such texts.
_TEXT_LIST_KEYS = frozenset(
    {
        "dataset.categories",
        "dataset.dates",
        "dataset.ignore",
        "dataset.numbers",
        "dataset.text",
        "shift.classes",
    }
)

# The defaults of `data_dir` and `run_dir` use these resolvers.
OmegaConf.register_new_resolver("user_cache", lambda: user_cache_dir("surefoot"), replace=True)
OmegaConf.register_new_resolver(
    "unique", lambda: secrets.token_hex(2), replace=True, use_cache=True
)


def compose_run_config(overrides: Sequence[str]) -> RunConfig:
    """Compose the config that `surefoot train` would run.

    Args:
        overrides: Hydra overrides, such as `["dataset=mnist", "seed=1"]`.

    Returns:
        The validated config.

    Raises:
        SurefootError: If an override or the resulting config is invalid.
    """
    setup_globals()  # Registers the `now` resolver, which `run_dir` uses.
    composed = compose_config(quote_text_overrides(overrides))
    search_paths = _get_search_paths(composed.hydra)
    task_keys = [str(key) for key in composed if key != "hydra"]
    return validate_run_config(OmegaConf.masked_copy(composed, task_keys), search_paths)


def validate_run_config(
    composed: DictConfig, search_paths: Sequence[str] | None = None
) -> RunConfig:
    """Resolve the interpolations of a job's config, and validate it.

    Args:
        composed: The config that Hydra composed, without its `hydra` section.
        search_paths: The config locations in which to look up `shift.dataset`. Defaults to those
            of the running Hydra job.

    Returns:
        The validated config.

    Raises:
        SurefootError: If a value is missing or invalid, or two settings conflict.
    """
    missing_keys = sorted(OmegaConf.missing_keys(composed))
    if missing_keys:
        assignments = " and ".join(f"{key}=..." for key in missing_keys)
        raise SurefootError(f"A required setting is missing. Set {assignments}")
    with translate_config_errors():
        values: Any = OmegaConf.to_container(composed, resolve=True)
        config = RunConfig.model_validate(complete_custom_sections(values))
    check_settings(config)
    if not config.shift.dataset:
        return config
    if search_paths is None:
        search_paths = _get_search_paths(HydraConfig.get())
    dataset = compose_shift_dataset(config.shift.dataset, composed, search_paths)
    return config.replace_fields(shift=config.shift.replace_fields(dataset_config=dataset))


def compose_shift_dataset(
    name: str, job_config: DictConfig | None = None, search_paths: Sequence[str] = ()
) -> DatasetConfig:
    """Compose the config of `shift.dataset`, the data set that tests distribution shift.

    Args:
        name: A choice of the `dataset` config group.
        job_config: The config against which interpolations such as `${seed}` are resolved.
            Defaults to the default config.
        search_paths: Additional config locations, such as those of `--config-dir`.

    Returns:
        The validated `dataset` section.

    Raises:
        SurefootError: If there is no such choice, or its config is incomplete or invalid.
    """
    try:
        composed = compose_config([f"dataset={name}"], search_paths)
    except SurefootError as error:
        # The message starts with "dataset", so the prefix turns that into "shift.dataset".
        raise SurefootError(f"shift.{error} For a file or directory, set shift.path.") from None
    missing_keys = sorted(OmegaConf.missing_keys(composed.dataset))
    if missing_keys:
        raise SurefootError(
            f"shift.dataset={name} has no value for {', '.join(missing_keys)}. Choose a data set "
            "whose config is complete, or set shift.path to a file or directory."
        )
    root = composed if job_config is None else copy.deepcopy(job_config)
    root.dataset = composed.dataset
    with translate_config_errors():
        values: Any = OmegaConf.to_container(root.dataset, resolve=True)
        return DatasetConfig.model_validate(add_custom_defaults(values, "dataset"))


def _get_search_paths(hydra_config: Any) -> list[str]:
    """Return the locations added by `--config-dir`, `--config-path` and `hydra.searchpath`."""
    return [
        f"{source.schema}://{source.path}"
        for source in hydra_config.runtime.config_sources
        if source.provider not in ("hydra", "schema")
    ]


def quote_text_overrides(arguments: Sequence[str]) -> list[str]:
    """Quote paths and column names, so they may contain spaces, accents, commas and brackets.

    Args:
        arguments: Command-line arguments as the user typed them.

    Returns:
        The same arguments, with each free-text value quoted in Hydra's override grammar.

    Examples:
        >>> quote_text_overrides(["dataset.target=sale price", "dataset.ignore=[a b,c]", "seed=1"])
        ["dataset.target='sale price'", "dataset.ignore=['a b','c']", 'seed=1']
    """
    return [_quote_override(argument) for argument in arguments]


def _quote_override(argument: str) -> str:
    """Quote the value of `KEY=VALUE` if the key takes free text."""
    key, _, value = argument.partition("=")
    starts_with_quote = "'" in value[:2] or '"' in value[:2]  # As in 'a' or ['a'].
    if key in _TEXT_LIST_KEYS and not starts_with_quote:
        if value.startswith("[") and value.endswith("]"):
            value = value[1:-1]
        names = [_quote_text(name.strip()) for name in value.split(",") if name.strip()]
        return f"{key}=[{','.join(names)}]"
    if key == "costs" and value.startswith("{"):
        # A sweep lists several mappings, as in {...},{...}.
        mappings = [_quote_text(mapping) for mapping in re.split("(?<=}),(?={)", value)]
        return f"{key}={','.join(mappings)}"
    if key in _TEXT_KEYS and value not in ("", "null"):
        return f"{key}={_quote_text(value)}"
    return argument


def _quote_text(text: str) -> str:
    """Quote `text` and escape its interpolations, unless it is already quoted."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()
