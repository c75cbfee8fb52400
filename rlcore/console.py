"""Where a run's notices and warnings go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging

from rlcore.redaction import scrubbed


def _scrub(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrubbed(record.getMessage()), None
    return True


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, so that lines print above a progress bar, which replaces it.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + scrubbed(self.format(record)), file=sys.stderr, flush=True)


@contextmanager
def show_logs() -> Iterator[None]:
    """Prints the "rlcore" logger and its children, unless the program has set up logging itself."""
    logger, handler = logging.getLogger("rlcore"), _Stderr()
    level, had_bars = logger.level, transformers_logging.is_progress_bar_enabled()
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(level or logging.INFO)
    logger.addFilter(_scrub)  # for a program's own handlers
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        if had_bars:
            transformers_logging.enable_progress_bar()
