"""Keeps the garbage collector off the many objects of modules, models and rows, which all stay alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python 3.12 freezes a few hundred objects by itself. A count above this means that the program called gc.freeze().
_MOST_FROZEN_BY_PYTHON = 20_000


@contextmanager
def uncollected() -> Iterator[None]:
    """Turn the garbage collector off within the block, and restore its state afterwards."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def frozen() -> Iterator[None]:
    """Exempt all that is alive now from collection within the block. A full collection would stall a step for 0.4 s."""
    if gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON:  # Unfreezing would undo the program's own freeze.
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
