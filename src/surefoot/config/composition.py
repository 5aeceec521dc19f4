"""Hydra's composition, isolated from the Hydra application that may be calling Surefoot.

`hydra.compose` needs `GlobalHydra`, which a caller's `@hydra.main` owns, and replaces OmegaConf
resolvers. This module calls the config loader behind it, which does neither.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NoReturn, override

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigLoadError
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from surefoot.config.directory import CONFIG_DIRECTORY
from surefoot.config.errors import translate_validation_errors
from surefoot.config.schema import Settings
from surefoot.errors import SurefootError

_LOCK = threading.Lock()  # Hydra's singletons and its override parser are not thread-safe.


class _EmptySchemaSource:
    """A Hydra config source that contains no configs."""

    def load_config(self, config_path: str) -> NoReturn:
        raise ConfigLoadError(f"No schema for {config_path}")


class _SchemalessRepository(ConfigRepository):
    """Hides `ConfigStore`, or Hydra would use a caller's entry named "config" as the schema."""

    @override
    def get_schema_source(self) -> Any:
        return _EmptySchemaSource()


def compose_config(overrides: Sequence[str], search_paths: Sequence[str] = ()) -> DictConfig:
    """Compose `conf/config.yaml` with overrides.

    Args:
        overrides: Strings in Hydra's override grammar, such as "model=vgg".
        search_paths: More locations of config groups, as `--config-dir` adds them.

    Returns:
        The config, with unresolved interpolations and the `hydra` node.

    Raises:
        SurefootError: If an override is invalid.
    """
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    search_path.append("main", str(CONFIG_DIRECTORY))
    for path in search_paths:
        search_path.append("command-line", path)
    search_path.append("schema", "structured://")

    with _LOCK, _preserve_version_base(), translate_config_errors():
        Plugins.instance()  # Registers the file://, pkg:// and structured:// sources.
        loader = ConfigLoaderImpl(search_path)
        loader.repository = _SchemalessRepository(search_path)
        return loader.load_configuration("config", list(overrides), RunMode.RUN)


@lru_cache(maxsize=64)
def compose_settings(overrides: tuple[str, ...]) -> dict[str, Any]:
    """Compose the config, and resolve only the keys that affect training (those of `Settings`).

    Args:
        overrides: Strings in Hydra's override grammar, such as "model=vgg".

    Returns:
        The values as built-in containers. They are cached, so callers must not modify them.

    Raises:
        SurefootError: If an override is invalid.
    """
    composed = compose_config(overrides)
    fields = [field for field in Settings.model_fields if field in composed]
    settings: Any = OmegaConf.to_container(OmegaConf.masked_copy(composed, fields), resolve=True)
    return settings


@contextmanager
def _preserve_version_base() -> Iterator[None]:
    """Restore an unspecified `version_base`, which Hydra sets to 1.1 when it first reads it."""
    previous = version.getbase()
    try:
        yield
    finally:
        if version.getbase() is version.__compat_version__:
            version.VersionBase.instance().version_base = previous


@contextmanager
def translate_config_errors() -> Iterator[None]:
    """Raise a Hydra, OmegaConf or pydantic error from the block as a `SurefootError`.

    Raises:
        SurefootError: With a one-line message that names the invalid override.
    """
    try:
        with translate_validation_errors():
            yield
    except (HydraException, OmegaConfBaseException) as error:
        raise SurefootError(_describe_composition_error(error)) from None


def _describe_composition_error(error: Exception) -> str:
    cause = error.__cause__
    if isinstance(error, MissingConfigException):
        return _describe_missing_choice(error)
    if isinstance(cause, OmegaConfBaseException) and isinstance(cause.parent_node, DictConfig):
        return _describe_unknown_key(str(cause.full_key), cause.parent_node)
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override!r}. Write KEY=VALUE, with lists as KEY=[a,b]."
    if "Ambiguous value" in str(error):
        return f"{str(error).splitlines()[0]}. Add -m to sweep, or write a list as [a,b]."
    first_paragraph = str(error).split("\n\n")[0]
    return " ".join(first_paragraph.split())


def _describe_missing_choice(error: MissingConfigException) -> str:
    """Describe an override that selects a file that its config group does not have."""
    group, _, choice = str(error.missing_cfg_file).rpartition("/")
    if (group, choice) == ("hydra/sweeper", "optuna"):
        return 'The Optuna sweeper is not installed. Install the extra: pip install ".[optuna]"'
    files = (CONFIG_DIRECTORY / group).glob("*.yaml")
    choices = error.options or sorted(file.stem for file in files)
    return f"{group or 'conf'} has no choice {choice!r}. Choose from: {', '.join(choices)}."


def _describe_unknown_key(key: str, section: DictConfig) -> str:
    """Describe an override of the dotted `key`, which its parent `section` does not have."""
    valid_keys = [str(name) for name in section if name not in ("hydra", "_target_")]
    if key in ("dataset.path", "dataset.target"):
        hint = "For a table of your own, add dataset=table; for images, dataset=image_folder"
    elif valid_keys:
        hint = f"Choose from: {', '.join(valid_keys)}"
    else:  # An empty config group: regularizer.l2 exists only after regularizer=l2.
        hint = f"Add {key.replace('.', '=', 1)} first"
    if key.startswith("trainer."):
        hint += f". Any other argument of Lightning's Trainer needs a plus sign: +{key}"
    return f"There is no setting {key!r}. {hint}."
