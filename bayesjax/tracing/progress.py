"""The progress bar of a long call."""

import sys
from typing import Any

lazy from tqdm import tqdm


def progress_bar(wanted: bool, **options: Any) -> Any:
    """A bar that shows in a terminal or a notebook, and stays out of logs."""
    is_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))
    is_watched = is_notebook or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(leave=False, disable=not (wanted and is_watched), **options)
