"""The errors whose message is the whole story, so the command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage or input: exit status 2. The message names the cause and the remedy."""


class RunError(Exception):
    """A run cannot go on, for a known reason: exit status 1."""


class RunStopped(RunError):
    """A signal has stopped the run, which can go on later."""


class ReplicaFailed(RunError):
    """A rollout has died or stalled. The core starts another in its place, and repeats its requests."""


class WorkerDied(RunError):
    """Under trainer.max_restarts, the run then begins again from its last checkpoint."""


class Outage(Exception):
    """A reward or a tool raises this when a service that it needs is down.

    That is not the model's fault, so the episode is left out instead of being penalised.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them where none is near."""
    known = sorted(known)
    swapped = [each for each in known if sorted(each) == sorted(word)]  # difflib puts gpro as near to gspo as to grpo
    if near := difflib.get_close_matches(word, swapped, n=1) or difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(known)}." if known else "There is none to choose from."
