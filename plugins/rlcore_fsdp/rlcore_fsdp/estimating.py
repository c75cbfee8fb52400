"""Estimates the engine's memory on a device, and lists the options that reduce it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rlcore import UsageError
from rlcore.logprobs import chunk_size
from rlcore.model import Estimate, Job, LayerShape, Widths, token_budget

if TYPE_CHECKING:
    from rlcore_fsdp.engine import FsdpEngine


def activations_per_token(widths: Widths, recomputed: bool, compiled: bool = False) -> int:
    """Return the number of activation values that one token keeps for the backward pass."""
    layers = [_kept_by(shape, widths.hidden, compiled) for shape in widths.shapes]
    return widths.layers * widths.hidden + 2 * max(layers) if recomputed else sum(layers) + max(layers)


def _kept_by(layer: LayerShape, hidden: int, compiled: bool) -> int:
    if compiled:
        kept = 4 * hidden + 2 * (layer.queries + layer.keys) + layer.values + layer.outputs + 3 * layer.inner
        return kept + (0 if layer.attends else layer.convolved + 3 * layer.outputs)
    kept = 8 * hidden + 3 * (layer.queries + layer.outputs) + 4 * layer.inner
    # Plain torch keeps a recurrence's chunks in fp32, and its state after each 64 tokens.
    return kept + (0 if layer.attends else 10 * (layer.convolved + layer.outputs) + layer.state // 16)


def budget_beside_head(free: float, token: float, widths: Widths, is_cpu: bool) -> int:
    """Return the token budget after setting memory aside for the output layer.

    That layer needs its gradient, and logits for every token or for one chunk, whichever is less.
    """
    free -= 6 * widths.vocabulary * widths.hidden
    steps = 1 if is_cpu else 8  # A CPU's free memory varies more, so its budget is rounded more coarsely.
    in_chunks = token_budget(free - 6 * chunk_size(is_cpu), token, is_cpu, steps)
    return max(in_chunks, token_budget(free, token + 6 * widths.vocabulary, is_cpu, steps))


def check_sizes(engine: "FsdpEngine", workers: int) -> None:
    """Raise UsageError unless each parallel size divides the number of workers."""
    for key in ("fsdp_size", "ulysses_sequence_parallel_size"):
        if workers % (size := getattr(engine, key) or 1):
            raise UsageError(f"engine.{key}={size} must divide the number of workers, which is {workers}.")


def estimate(engine: "FsdpEngine", job: Job) -> Estimate:
    """Return one worker's resident memory, and the working memory of a step."""
    check_sizes(engine, job.workers)
    split = engine.ulysses_sequence_parallel_size
    widths = Widths.of(job.model.config)
    size = job.dtype.itemsize
    heads = getattr(job.model.config.get_text_config(), "num_attention_heads", split) if split > 1 else split
    if heads % split:
        raise UsageError(
            f"engine.ulysses_sequence_parallel_size={split} must divide the model's {heads} attention heads."
        )
    total = job.model.parameters[0]
    trained = job.model.parameters[1] * job.trains
    shards = engine.fsdp_size or job.workers
    is_sharded = job.workers > 1 or engine.param_offload
    # This is the fraction of a tensor that is on this device.
    stays = (job.is_cpu or not engine.param_offload) / shards
    copied = size != 4 and not is_sharded  # FSDP casts a sharded master weight as it all-gathers it, and keeps no copy.
    resident = {"weights": ((total - trained) * size + trained * (4 + size * copied)) * stays}
    moments = {"optimiser": 8 * trained * stays}
    if job.is_cpu or not engine.optimizer_offload:
        resident |= moments

    gradients = 4 * trained * stays
    head = widths.vocabulary * widths.hidden
    recomputed = engine.activation_checkpointing or not job.trains
    free = job.free - sum(resident.values()) - gradients
    token = size * activations_per_token(widths, recomputed, engine.compile and not job.is_cpu and split == 1)
    budget = job.budget or split * budget_beside_head(free, token, widths, job.is_cpu)
    share = job.tokens * split / job.workers
    tokens = max(share / -(-share // budget), job.longest) / split
    working = {
        "gradients": gradients,
        "activations": tokens * token,
        "logits": min(tokens * widths.vocabulary, chunk_size(job.is_cpu)) * (4 * size if job.is_cpu else 2 * size),
        "output layer's gradient": head * (4 + size) * (trained > head),
        "gathered layers": is_sharded * (2 * head + 2 * total / widths.layers) * size,
    }
    if engine.optimizer_offload and not job.is_cpu and sum(working.values()) < gradients + moments["optimiser"]:
        working = {"gradients": gradients} | moments  # Offloaded moments return to the device for the step.
    return Estimate(resident, working)


def layouts(workers: int) -> Iterator[dict[str, Any]]:
    """Yield combinations of activation checkpointing, Ulysses and offloading, the fastest first."""
    for offload in ({}, {"param_offload": True}):
        for split in (size for size in (1, 2, 4, 8) if workers % size == 0):
            for recomputed in (False, True):
                sizes = {"fsdp_size": None, "ulysses_sequence_parallel_size": split}
                yield sizes | {"activation_checkpointing": recomputed} | offload
