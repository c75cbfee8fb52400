"""Launches Triton kernels, and compiles them side by side before they are first needed.

On Hopper, a kernel can start while the one before it is still running (programmatic dependent launch). That hides most
of a launch's latency. Such a kernel has an OVERLAP parameter. It calls `await_inputs` before it touches any memory
that the previous kernel may still be using.
"""
# mypy: allow-untyped-defs

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rlcore.contracts import Device

_compilers: ContextVar[ThreadPoolExecutor | None] = ContextVar("compilers", default=None)


class Gpu(NamedTuple):
    """The properties of a GPU by which kernels choose their launch options."""

    is_hopper_or_later: bool
    shared_bytes: int  # A program can have this much shared memory.


@functools.cache
def gpu() -> Gpu:
    """Describe the current GPU, or Triton's interpreter."""
    if triton.knobs.runtime.interpret:
        return Gpu(False, 2**18)
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Gpu(target.backend == "cuda" and target.arch >= 90, properties["max_shared_mem"])


def cdiv(size: int, step: int) -> int:
    """Divide and round up. On the host, Triton's own function takes as long as a kernel's launch."""
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    """Return the smallest power of two that is no less than a positive size."""
    return 1 << (size - 1).bit_length()


def stages_that_fit(wanted: int, stage_bytes: int) -> int:
    """Return the depth of a kernel's pipeline, which is less than wanted on a GPU with little shared memory."""
    return max(min(wanted, gpu().shared_bytes // stage_bytes), 1)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait for the previous kernel to finish, and let the next one start."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


class Kernel:
    """Wraps a `triton.jit` function, and is launched like one. It fills in the OVERLAP parameter, if there is one."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._can_overlap = "OVERLAP" in function.arg_names
        self._compiling: dict[str, Future[Any]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if self._can_overlap:
            options |= {"OVERLAP": True, "launch_pdl": True} if gpu().is_hopper_or_later else {"OVERLAP": False}
        if compilers := _compilers.get():
            named = zip(self._function.arg_names, args, strict=False)  # Constants have names in capitals.
            variant = repr([each if name.isupper() else type(each) for name, each in named]) + repr(options)
            if variant not in self._compiling:
                # The launcher is left to the first launch. Triton loads all launchers through one shared module, so
                # two threads that load at once can get each other's.
                run = self._function.run
                self._compiling[variant] = compilers.submit(run, *args, grid=grid, warmup=True, **options)
            return
        if self._compiling:  # A compiler's error is ignored here, since the launch raises it again.
            wait(list(self._compiling.values()))
            self._compiling = {}
        self._function.run(*args, grid=grid, warmup=False, **options)


@contextmanager
def rehearsing(device: Device) -> Iterator[None]:
    """Start to compile each Kernel that is launched in this context, in the background, and run none of them.

    Their outputs are left uninitialised, so nothing in the context may use one as an index.
    """
    gpu()  # Start Triton's driver here, so that the threads do not race to start it.
    compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "rlcore-compiler", initializer=device.activate)
    token = _compilers.set(compilers)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # A backward pass has to see the context too.
            yield
    finally:
        _compilers.reset(token)
        compilers.shutdown(wait=False)
