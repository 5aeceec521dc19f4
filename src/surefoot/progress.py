"""Surefoot's logger and progress bars. Progress is shown only if the logger's level allows INFO."""

import logging
from typing import Any

from tqdm import tqdm

log = logging.getLogger("surefoot")


def create_progress_bar(description: str, hidden: bool = False, **options: Any) -> tqdm:
    """Create a progress bar that appears on a terminal, but not in redirected output.

    Args:
        description: The text before the bar.
        hidden: Whether to disable the bar on a terminal too.
        **options: Other arguments of `tqdm`.

    Returns:
        The bar. It is erased when it closes.
    """
    # With `disable=None`, tqdm disables itself unless it writes to a terminal.
    disable = True if hidden or not log.isEnabledFor(logging.INFO) else None
    return tqdm(desc=description, leave=False, dynamic_ncols=True, disable=disable, **options)
