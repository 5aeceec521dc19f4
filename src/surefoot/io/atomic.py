"""Atomic file writes, which leave no partially written file after a crash."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError, format_error

PARTIAL_SUFFIX = ".partial"


class WriteError(SurefootError, ValueError):
    """A failed write. It is also a ValueError, as the scikit-learn estimators' errors are."""


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Provide a temporary path, and rename it to `target` if the block succeeds.

    Args:
        target: The file to create or replace. Missing parent directories are created.

    Yields:
        A path in the directory of `target`, which the block must write.

    Raises:
        WriteError: If the file cannot be written.
    """
    temporary_file = target.with_name(f".{target.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    with _translate_os_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_file
            with temporary_file.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_file.replace(target)
        finally:
            temporary_file.unlink(missing_ok=True)


@contextmanager
def fill_empty_directory(directory: Path, option: str) -> Iterator[None]:
    """Require a new or empty directory, and remove what the block adds to it if the block fails.

    Args:
        directory: The directory into which the block writes files.
        option: The argument that set `directory`, for the hint "Choose a new or empty OPTION."

    Raises:
        SurefootError: If `directory` is a file, or contains anything other than dotfiles.
    """
    with _translate_os_errors(directory):
        require_empty_directory(directory, option)
        new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        hidden_files = set(directory.glob("*"))
    try:
        yield
    except BaseException:
        with suppress(OSError):  # The block's error is the one to report.
            for file in set(directory.glob("*")) - hidden_files:
                file.unlink()
            for path in new_directories:
                path.rmdir()
        raise


@contextmanager
def _translate_os_errors(target: Path) -> Iterator[None]:
    """Raise an `OSError` as a `WriteError` that names `target`, and not a temporary file."""
    try:
        yield
    except OSError as error:
        cause = OSError(error.errno, error.strerror) if error.strerror else error
        raise WriteError(f"Cannot write {target}: {format_error(cause)}") from error


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of processes that were killed during `write_atomically`.

    Args:
        directory: The directory to search recursively.
    """
    for file in directory.rglob(f".*{PARTIAL_SUFFIX}"):
        file.unlink()


def require_empty_directory(directory: Path, option: str) -> None:
    """Check that an output directory is empty or does not exist.

    Args:
        directory: The directory to check.
        option: The argument that set `directory`, for the hint "Choose a new or empty OPTION."

    Raises:
        SurefootError: If `directory` is a file, or contains anything other than dotfiles.
    """
    if directory.is_file():
        raise SurefootError(f"{directory} is a file. Choose a new or empty {option}.")
    if directory.exists() and any(not file.name.startswith(".") for file in directory.iterdir()):
        raise SurefootError(f"{directory} contains other files. Choose a new or empty {option}.")


def write_bytes(target: Path, content: bytes) -> None:
    """Write a binary file atomically.

    Args:
        target: The file to create or replace. Missing parent directories are created.
        content: The file's contents.

    Raises:
        WriteError: If the file cannot be written.
    """
    with write_atomically(target) as temporary_file:
        temporary_file.write_bytes(content)


def write_text(target: Path, text: str) -> None:
    """Write a UTF-8 text file atomically.

    Args:
        target: The file to create or replace. Missing parent directories are created.
        text: The file's contents.

    Raises:
        WriteError: If the file cannot be written.
    """
    write_bytes(target, text.encode())


def write_json(target: Path, value: Any) -> None:
    """Write an indented JSON file atomically.

    Args:
        target: The file to create or replace. Missing parent directories are created.
        value: A JSON-compatible value, without NaN or infinity.

    Raises:
        WriteError: If the file cannot be written.
    """
    write_text(target, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(source: Path) -> Any:
    """Read a JSON file.

    Args:
        source: The file's path.

    Returns:
        The parsed value.
    """
    return json.loads(source.read_bytes())
