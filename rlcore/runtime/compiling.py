"""Applies torch.compile to functions whose inputs differ only in their number of tokens."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlcore.contracts import Device, DeviceCapability, supports

_turn = threading.Lock()
_next_turn = threading.Lock()


@contextmanager
def taking_turns() -> Iterator[None]:
    """Keep other threads from running a model during work that may compile, since tracing patches all of torch."""
    with _next_turn:  # This stops a thread that has just had its turn from overtaking one that waits.
        _turn.acquire()
    try:
        yield
    finally:
        _turn.release()


def may_compile(device: Device) -> bool:
    """Tell whether to use torch.compile on this device.

    A deterministic run does not: the compiler picks kernels by the first length that it sees, which a resume changes.
    """
    return supports(device, DeviceCapability.COMPILE) and not torch.are_deterministic_algorithms_enabled()


@functools.cache
def compile_over_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` once for any first dimension of its tensors. No gradient passes through the result."""
    compiled = torch.compile(function, dynamic=False)

    def call(*args: Any) -> Any:
        if len(args[0]) < 2:  # the compiler treats sizes 0 and 1 as cases of their own
            return function(*args)
        # Without detaching, the compiler would also specialise on the tensors that these are views of.
        args = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args)
        for arg in args:
            if isinstance(arg, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        with many_variants():
            return compiled(*args)

    return call


def many_variants() -> Any:
    """Return a context that raises torch's recompile limits to fit every role, dtype and kind of layer.

    Past those limits, torch would stop compiling.
    """
    return torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=1024)
