"""The `surefoot` command."""

from surefoot.cli.commands import main

__all__ = ["main"]
