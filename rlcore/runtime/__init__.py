"""What every process needs: concurrency, time limits, signals, seeds, collectives, logs and redaction."""

from typing import TYPE_CHECKING

from rlcore.runtime.lazy import lazy_getattr

if TYPE_CHECKING:
    from rlcore.runtime.collectives import COLLECTIVE_TIMEOUT, some_process_group
    from rlcore.runtime.compiling import compile_over_rows, many_variants, may_compile, taking_turns
    from rlcore.runtime.concurrency import block_on, gather, resolved, settle
    from rlcore.runtime.redaction import scrubbed
    from rlcore.runtime.time_limits import OutOfTime, run_with_limit

__all__ = [
    "COLLECTIVE_TIMEOUT",
    "OutOfTime",
    "block_on",
    "compile_over_rows",
    "gather",
    "many_variants",
    "may_compile",
    "resolved",
    "run_with_limit",
    "scrubbed",
    "settle",
    "some_process_group",
    "taking_turns",
]

# Some of these need torch, which `rlcore plugins` and reward workers must not import.
__getattr__ = lazy_getattr(__name__, __all__, ["concurrency", "redaction", "time_limits", "collectives", "compiling"])
