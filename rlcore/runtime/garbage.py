"""Keeps the garbage collector off the many objects of modules, models and rows, which all stay alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FEW_OBJECTS = 20_000  # Python 3.12 freezes some objects of its own. A program that has imported torch has far more.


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
    if gc.get_freeze_count() > _FEW_OBJECTS:  # The program does so itself, and unfreezing would undo that.
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
