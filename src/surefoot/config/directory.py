"""The location of the built-in config groups."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel contains conf/ inside the package, and a checkout at its root.
CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "conf"
if not CONFIG_DIRECTORY.exists():
    CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parents[1] / "conf"
