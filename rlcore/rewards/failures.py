"""Turns what a reward function raised into scores."""

import traceback

from rlcore.episodes import Score
from rlcore.errors import Outage


def failed_scores(error: BaseException, count: int) -> list[Score]:
    """Return a score with the traceback for each of the `count` episodes of the call that raised."""
    text = "".join(traceback.format_exception(error))
    return [Score(None, error=text, is_outage=isinstance(error, Outage)) for _ in range(count)]
