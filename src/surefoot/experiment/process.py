"""Process-wide settings for the command line: logging, the allocator, imports and the GC.

Only commands call these functions. The library leaves its caller's process unchanged.
"""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surefoot.progress import log

# The parameter numbers of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_TRIM_THRESHOLD_BYTES = 2**30  # The heap keeps up to this much freed memory.
_MMAP_THRESHOLD_BYTES = 2**25  # Smaller allocations use the heap instead of `mmap`.


def configure_output() -> None:
    """Enable the log, and escape the characters that standard output cannot encode.

    Redirected output on Windows uses a legacy code page, which may lack characters of column names
    and labels. Standard error always escapes them.
    """
    enable_log()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def quote_path(path: str | Path) -> str:
    """Quote a path for a command that the user will paste into a shell.

    Args:
        path: The path to quote.

    Returns:
        One argument for cmd.exe on Windows, or for a POSIX shell elsewhere.
    """
    if platform.system() == "Windows":
        # cmd.exe has no single quotes, and a Windows path cannot contain a double quote.
        return f'"{path}"'
    return shlex.quote(str(path))


def enable_log() -> None:
    """Print Surefoot's log at level INFO to standard error, without affecting other loggers."""
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


def prepare_for_training() -> None:
    """Remove two overheads of each training step. Call this after Lightning is imported."""
    # By default, glibc returns each step's freed tensors to the operating system, so the next
    # step incurs page faults for the same memory.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    # Lightning sets this variable to allow forking. With it, Adam queries NVML in every step.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


@contextmanager
def allow_working_directory_imports() -> Iterator[None]:
    """Add the working directory to the end of `sys.path`, where it cannot shadow a library."""
    working_directory = str(Path.cwd())
    sys.path.append(working_directory)
    try:
        yield
    finally:
        sys.path.remove(working_directory)


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Pause garbage collection for a block of imports, and exempt their objects from it.

    Torch and its dependencies create about a million objects that live until exit. Scanning them
    in each full collection costs seconds.
    """
    initial_module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > initial_module_count:
            gc.freeze()
            if "triton" in sys.modules:  # At exit, Triton reports its frozen objects as leaks.
                atexit.register(gc.unfreeze)
        gc.enable()
