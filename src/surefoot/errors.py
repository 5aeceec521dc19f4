"""The exceptions for errors that the user can fix, and their formatting on the command line."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_HINTS_BY_ERRNO = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EACCES: "Choose a path that you have permission to access",
    errno.EROFS: "Choose a path on a writable file system",
}


class SurefootError(Exception):
    """An error that the user can fix, such as an invalid setting or an unreadable input file.

    The message names the cause and the fix. The command line prints it as one line, without a
    traceback, and exits with status 1. The estimators' `fit` and prediction methods raise a
    `ValueError` with the same message instead, as scikit-learn expects.

    Examples:
        >>> import surefoot
        >>> try:
        ...     surefoot.load("no/such/directory")
        ... except surefoot.SurefootError:
        ...     print("The model could not be loaded.")
        The model could not be loaded.
    """


class UnsupportedError(SurefootError, ValueError):
    """Inputs or outputs of an unsupported type or shape. The message lists the supported ones."""


def format_error(error: Exception) -> str:
    """Format an exception for the user.

    Args:
        error: Any exception.

    Returns:
        Its message. For an operating system error, the cause, the file name and a hint.
    """
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    location = f": {error.filename}" if error.filename else ""
    cause = f"{error.strerror}{location}."
    hint = _HINTS_BY_ERRNO.get(error.errno or 0)
    return f"{cause} {hint}, and try again." if hint else cause


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a `SurefootError` or `OSError` from the block as one line, and exit with status 1."""
    try:
        yield
    except (SurefootError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
