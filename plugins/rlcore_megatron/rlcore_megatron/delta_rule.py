"""Computes the gated delta rule over a row of sequences, with fla-core's kernels or in plain torch.

Each head has a state S, which starts at zero in every sequence. For each token, S decays by exp(g), and then moves by
beta towards mapping the token's key to its value. The output is the query times S. Queries and keys are L2-normalised.
"""

import functools
import logging
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.batches import to_device

log = logging.getLogger("rlcore")

_CHUNK = 64
_TRIAL_LENGTHS = (200, 1, 64, 119)
_TRIAL_TOLERANCE = 0.02  # The kernels round their intermediate values to bf16.


class Sequences:
    """Describes a row's sequences, and cuts each into chunks of its own.

    The chunks are ordered by their number within their sequence, and then from the longest sequence to the shortest.
    So each step of the scan takes the next few chunks, and the first few states of the step before.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        chunks = -(-lengths // _CHUNK)
        running = (chunks > np.arange(chunks.max())[:, None]).sum(1)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        positions = np.arange(lengths.sum()) - (lengths.cumsum() - lengths)[owners]
        ranking = (-chunks).argsort(kind="stable").argsort()
        chunk = (running.cumsum() - running)[positions // _CHUNK] + ranking[owners]
        self.running: list[int] = running.tolist()  # This many sequences take part in each step.
        self.slots = to_device(chunk * _CHUNK + positions % _CHUNK, device)
        self.positions = to_device(positions, device)
        self.bounds = to_device(np.append(0, lengths.cumsum()), device)

    def chunked(self, tokens: Tensor) -> Tensor:
        """Turn [tokens, heads, size] into fp32 [chunks, heads, chunk size, size], padded with zeros."""
        padded = tokens.new_zeros(sum(self.running) * _CHUNK, *tokens.shape[1:]).index_copy(0, self.slots, tokens)
        return padded.unflatten(0, (-1, _CHUNK)).transpose(1, 2).float().contiguous()

    def unchunked(self, chunks: Tensor) -> Tensor:
        """Undo `chunked`, but for the dtype."""
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self.slots)


# It takes queries, keys and values of shape [tokens, heads, size], and g and beta of shape [tokens, heads].
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Sequences], Tensor]


def plain_rule(queries: Tensor, keys: Tensor, values: Tensor, g: Tensor, beta: Tensor, row: Sequences) -> Tensor:
    """Solve all chunks at once for a state of zero, and then pass the states from chunk to chunk, in fp32."""
    dtype = values.dtype
    queries = _unit(row.chunked(queries)) * queries.shape[2] ** -0.5
    keys = _unit(row.chunked(keys))
    values = row.chunked(values)
    beta = row.chunked(beta[..., None])
    decayed = row.chunked(g[..., None])[..., 0].cumsum(2)[..., None]  # The log of the decay since the chunk's start.
    identity = torch.eye(_CHUNK, device=keys.device)
    is_later = torch.ones_like(identity, dtype=torch.bool).triu(1)
    between = (decayed - decayed.mT).masked_fill(is_later, -torch.inf).exp()

    # What a token writes depends on what the chunk's earlier tokens wrote, which is a triangular system.
    overlaps = (beta * between * (keys @ keys.mT)).tril(-1) + identity
    solved = torch.linalg.solve_triangular(overlaps, identity.expand_as(overlaps), upper=False, unitriangular=True)
    solved = solved * beta.mT
    at_end = decayed[:, :, -1:]
    terms = (solved @ values, solved @ (keys * decayed.exp()), keys * (at_end - decayed).exp(), at_end.exp())

    state = keys.new_zeros(row.running[0], keys.shape[1], keys.shape[3], values.shape[3])
    states = []
    written = []
    for fresh, reading, writing, decay in zip(*(term.split(row.running) for term in terms), strict=True):
        state = state[: len(fresh)]
        states.append(state)
        written.append(fresh - reading @ state)
        state = state * decay + writing.mT @ written[-1]
    outputs = (queries * decayed.exp()) @ torch.cat(states) + (between * (queries @ keys.mT)) @ torch.cat(written)
    return row.unchunked(outputs.to(dtype))


def fla_rule(queries: Tensor, keys: Tensor, values: Tensor, g: Tensor, beta: Tensor, row: Sequences) -> Tensor:
    """Call fla-core's Triton kernels on the whole row."""
    kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    queries, keys, values, g, beta = (tensor[None].contiguous() for tensor in (queries, keys, values, g, beta))
    return kernel(queries, keys, values, g=g, beta=beta, use_qk_l2norm_in_kernel=True, cu_seqlens=row.bounds)[0][0]


@functools.cache
def choose_rule(device: torch.device, dtype: torch.dtype, heads: int, key_size: int, value_size: int) -> DeltaRule:
    """Return fla-core's rule if it passes a trial at these sizes, or else the plain one, and log the choice."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        obstacle = "fla-core's kernels are for bf16 on CUDA"
    elif not find_spec("fla"):
        obstacle = "fla-core, which is faster, is not installed"
    else:
        log.info("Comparing fla-core's gated delta rule with plain torch. Tuning its kernels can take minutes.")
        fault = trial(fla_rule, device, dtype, heads, key_size, value_size)
        obstacle = fault and f"fla-core failed its trial: {fault}"
    if obstacle:
        log.info("The gated delta rule runs in plain torch, since %s.", obstacle)
        return plain_rule
    log.info("The gated delta rule runs on fla-core's kernels, whose output and gradients matched plain torch's.")
    return fla_rule


@torch.enable_grad()
def trial(rule: DeltaRule, device: torch.device, dtype: torch.dtype, heads: int, key_size: int, value_size: int) -> str:
    """Return how the rule's output or a gradient differs from the plain rule's, or "" if none does."""
    row = Sequences(np.array(_TRIAL_LENGTHS), device)
    generator = torch.Generator().manual_seed(0)

    def drawn(*size: int) -> Tensor:
        return torch.randn(sum(_TRIAL_LENGTHS), heads, *size, generator=generator, device="cpu").to(device, dtype)

    # The decay is slow, so that a state which crosses chunks or sequences wrongly shows.
    inputs = [
        drawn(key_size),
        drawn(key_size),
        drawn(value_size),
        -0.02 * F.softplus(drawn().float()),
        drawn().sigmoid(),
    ]
    upstream = drawn(value_size)

    def results(function: DeltaRule) -> list[Tensor]:
        queries, keys, values, g, beta = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = function(queries, keys, values, g, beta, row)
        return [tensor.float() for tensor in (output.detach(), *torch.autograd.grad(output, leaves, upstream))]

    try:
        found = results(rule)
    except Exception as error:  # fla-core refuses some combinations of GPU and Triton.
        return f"{type(error).__name__}: {error}"
    names = ("output", *(f"gradient for {name}" for name in ("queries", "keys", "values", "g", "beta")))
    for name, ours, expected in zip(names, found, results(plain_rule), strict=True):
        gap = ((ours - expected).norm() / expected.norm()).item()
        if not gap < _TRIAL_TOLERANCE:
            return f"its {name} is off by {gap:.1%}"
    return ""


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
