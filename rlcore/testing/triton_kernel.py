"""The device suite runs this kernel. It has a module of its own, since Triton is not installed everywhere."""

import triton
import triton.language as tl


@triton.jit
def double(values: tl.tensor) -> None:
    """Double the first 16 values in place."""
    places = values + tl.arange(0, 16)
    tl.store(places, 2 * tl.load(places))
