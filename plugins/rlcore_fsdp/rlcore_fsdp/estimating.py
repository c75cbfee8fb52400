"""Estimates the engine's memory on a device, and lists the options that reduce it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlcore import UsageError
from rlcore.logprobs import chunk_size
from rlcore.model import Budget, Estimate, Job, LayerShape, Widths, recomputes_always, token_budget, tokens_that_fit

if TYPE_CHECKING:
    from rlcore_fsdp.engine import FsdpEngine

_WITHOUT_MARGIN = 1.4  # A budget leaves a safety margin, so a micro-batch that is this many times larger still fits.
# Up to this hidden size, a GPU would wait for the host to launch its kernels, so micro-batches may be larger.
_NARROW_HIDDEN = 1024
_NARROW_TOKENS = 24576


@dataclass(frozen=True)
class Sizes:
    """What the engine's memory follows from. `rlcore check` reads it from a config, and an engine from its model."""

    widths: Widths
    weight_bytes: float  # All weights take this many in the compute dtype, or quantised.
    trained: int  # The number of trained parameters.
    has_adapters: bool
    expert_bytes: float  # The routed experts' part of `weight_bytes`.
    largest_quantised: int  # The number of values in the largest weight that is dequantised for its product.
    is_tied: bool  # The output layer is the embedding.
    itemsize: int  # The bytes of a value in the compute dtype.
    workers: int
    is_cpu: bool


def activations_per_token(widths: Widths, recomputed: bool, compiled: bool, on_triton: bool) -> int:
    """Return the number of activation values that one token keeps for the backward pass."""
    layers = [_kept_by(shape, widths.hidden, compiled, on_triton) for shape in widths.shapes]
    return widths.layers * widths.hidden + 2 * max(layers) if recomputed else sum(layers) + max(layers)


def _kept_by(layer: LayerShape, hidden: int, compiled: bool, on_triton: bool) -> int:
    if compiled:
        in_mlp = 2 * layer.routed if on_triton and layer.routed else 3 * layer.inner
        kept = 4 * hidden + 2 * (layer.queries + layer.keys) + layer.values + layer.outputs + in_mlp
        return kept + (0 if layer.attends else layer.convolved + 3 * layer.outputs)
    kept = 8 * hidden + 3 * (layer.queries + layer.outputs) + 4 * layer.inner
    # Plain torch keeps a recurrence's chunks in fp32, and its state after each 64 tokens.
    return kept + (0 if layer.attends else 10 * (layer.convolved + layer.outputs) + layer.state // 16)


def micro_batch_budget(engine: "FsdpEngine", sizes: Sizes, free: float, kept: float, recomputed: float) -> Budget:
    """Return the budget, given the bytes that are free once the weights and the optimiser have loaded.

    A token takes `kept` bytes of activations, or `recomputed` bytes under activation checkpointing.
    """
    free -= sum(_needed_by_any_pass(engine, sizes).values())
    split = engine.ulysses_sequence_parallel_size
    setting = engine.activation_checkpointing
    plain = _micro_batch_size(sizes, free, kept)
    if not sizes.trained or recomputes_always(setting, plain):
        return Budget(_micro_batch_size(sizes, free, recomputed) * split, 0)
    beside_chunk = free - 6 * chunk_size(sizes.is_cpu)
    # Logits are kept only where they fit beside the activations, so they never make a micro-batch smaller.
    with_logits = kept + _kept_logit_bytes(sizes)
    keeps_logits_up_to = max(int(tokens_that_fit(beside_chunk, with_logits)), 0)
    if sizes.widths.hidden <= _NARROW_HIDDEN and not sizes.is_cpu:
        plain = max(plain, token_budget(beside_chunk, with_logits, is_cpu=False, steps=8, most=_NARROW_TOKENS))
    if setting is False:
        return Budget(plain * split, math.inf, keeps_logits_up_to)
    # A single long sequence, or a budget that the user has set, can still be too large.
    fitting = tokens_that_fit(beside_chunk, kept)
    return Budget(plain * split, _WITHOUT_MARGIN * max(fitting, plain), keeps_logits_up_to)


def _micro_batch_size(sizes: Sizes, free: float, token_bytes: float) -> int:
    """The output layer needs logits for every token or for one chunk, whichever is less."""
    is_cpu = sizes.is_cpu
    steps = 1 if is_cpu else 8  # A CPU's free memory varies more, so its budget is rounded more coarsely.
    in_chunks = token_budget(free - 6 * chunk_size(is_cpu), token_bytes, is_cpu, steps)
    whole = token_budget(free, token_bytes + 6 * sizes.widths.vocabulary, is_cpu, steps)
    return max(in_chunks, whole)


def _kept_logit_bytes(sizes: Sizes) -> int:
    """A token's logits are kept in fp32 on a CPU, and in the compute dtype elsewhere."""
    return sizes.widths.vocabulary * (4 if sizes.is_cpu else sizes.itemsize)


def check_sizes(engine: "FsdpEngine", workers: int) -> None:
    """Raise UsageError unless each parallel size divides the number of workers."""
    for key in ("fsdp_size", "ulysses_sequence_parallel_size", "expert_model_parallel_size"):
        if workers % (size := getattr(engine, key) or 1):
            raise UsageError(f"engine.{key}={size} must divide the number of workers, which is {workers}.")
    if (engine.fsdp_size or workers) % (size := engine.expert_model_parallel_size):
        raise UsageError(f"engine.expert_model_parallel_size={size} must divide engine.fsdp_size={engine.fsdp_size}.")


def estimate(engine: "FsdpEngine", job: Job) -> Estimate:
    """Return one worker's resident memory, and the working memory of a step."""
    check_sizes(engine, job.workers)
    _check_model(engine, job)
    size = job.dtype.itemsize
    sizes = _sizes_of(job)
    trained = sizes.trained

    # FSDP casts a sharded master weight as it all-gathers it, and keeps no copy.
    copied = size != 4 and not _is_sharded(engine, sizes)
    frozen = sizes.weight_bytes - trained * size
    resident = {"weights": (frozen + trained * (4 + size * copied)) * _share_here(engine, sizes)}
    if job.is_cpu or not engine.optimizer_offload:
        resident["optimiser"] = job.optimizer_bytes * trained * _share_here(engine, sizes)

    split = engine.ulysses_sequence_parallel_size
    divides_experts = engine.expert_model_parallel_size > 1 and sizes.expert_bytes
    compiled = engine.compile and not job.is_cpu and split == 1 and not divides_experts
    # This is the only mixture with Triton layers, which keep far fewer activations of its experts.
    on_triton = job.model.config.model_type == "qwen3_moe" and not (job.quantization or sizes.has_adapters)
    kept, recomputed = (size * activations_per_token(sizes.widths, each, compiled, on_triton) for each in (False, True))
    chosen = micro_batch_budget(engine, sizes, job.free - sum(resident.values()), kept, recomputed)
    budget = job.budget or chosen.tokens
    share = job.tokens * split / job.workers
    usual = share / -(-share // budget) / split
    tokens = max(usual, job.longest / split)
    activations = max(count * (recomputed if count > chosen.recomputes_above else kept) for count in (usual, tokens))
    logits = min(tokens * sizes.widths.vocabulary, chunk_size(job.is_cpu)) * (4 * size if job.is_cpu else 4 + size)
    is_capped = getattr(job.model.config.get_text_config(), "final_logit_softcapping", None)
    if usual <= chosen.keeps_logits_up_to and (job.is_cpu or (engine.compile and not is_capped)):
        logits += usual * _kept_logit_bytes(sizes)
    working = _needed_by_any_pass(engine, sizes) | {"activations": activations, "logits": logits}
    return Estimate(resident, working, budget, _offloaded(engine, job, sizes))


def _offloaded(engine: "FsdpEngine", job: Job, sizes: Sizes) -> float:
    """Return the bytes that one worker keeps on the host. Gradients are there too if the weights are."""
    if job.is_cpu or not (engine.optimizer_offload or engine.param_offload):
        return 0
    whole = job.optimizer_bytes * sizes.trained
    if engine.param_offload:
        whole += sizes.weight_bytes + sizes.trained * (8 - sizes.itemsize)
    return whole / (engine.fsdp_size or sizes.workers)


def _sizes_of(job: Job) -> Sizes:
    model = job.model
    size = job.dtype.itemsize
    total, trained = model.parameters
    has_adapters = bool(model.settings.lora_rank)
    packings = model.packings(job.quantization) if job.quantization else {}
    weight_bytes = model.weight_bytes(size, job.quantization)
    return Sizes(
        model.widths,
        weight_bytes + trained * size * (has_adapters and job.trains),
        trained * job.trains,
        has_adapters,
        weight_bytes * model.expert_parameters / total,
        max((model.shapes[name].numel() for name in packings), default=0),
        bool(getattr(model.config, "tie_word_embeddings", False)),
        size,
        job.workers,
        job.is_cpu,
    )


def _needed_by_any_pass(engine: "FsdpEngine", sizes: Sizes) -> dict[str, float]:
    """Return the working memory that does not depend on the number of tokens."""
    head = sizes.widths.vocabulary * sizes.widths.hidden
    trains_all = bool(sizes.trained) and not sizes.has_adapters
    needed = {
        "gradients": 4 * sizes.trained * _share_here(engine, sizes),
        "output layer's gradient": head * (4 + sizes.itemsize) * trains_all,
        "dequantised weight": sizes.largest_quantised * sizes.itemsize,
    }
    if _is_sharded(engine, sizes):
        tables = head * (1 if sizes.is_tied else 2) * sizes.itemsize
        elsewhere = sizes.expert_bytes * (1 - 1 / engine.expert_model_parallel_size)
        layer = max(sizes.weight_bytes - tables - elsewhere, 0) / sizes.widths.layers
        # Two layers are gathered at a time. One layer's gradient is whole, and again in fp32 for its reduce-scatter.
        needed["gathered layers"] = tables + 2 * layer + layer * (1 + 4 / sizes.itemsize) * trains_all
    return needed


def _is_sharded(engine: "FsdpEngine", sizes: Sizes) -> bool:
    return sizes.workers > 1 or engine.param_offload


def _share_here(engine: "FsdpEngine", sizes: Sizes) -> float:
    """Return the fraction of a weight that stays on this device."""
    return 0 if engine.param_offload and not sizes.is_cpu else 1 / (engine.fsdp_size or sizes.workers)


def _check_model(engine: "FsdpEngine", job: Job) -> None:
    split = engine.ulysses_sequence_parallel_size
    heads = getattr(job.model.config.get_text_config(), "num_attention_heads", split) if split > 1 else split
    if heads % split:
        raise UsageError(
            f"engine.ulysses_sequence_parallel_size={split} must divide the model's {heads} attention heads."
        )
    size = engine.expert_model_parallel_size
    counts = job.model.expert_counts if size > 1 else set()
    if size > 1 and not counts and job.trains and not job.model.value_head:
        raise UsageError(
            f"engine.expert_model_parallel_size={size} needs a model whose experts have transformers' common "
            "interface. Unset it."
        )
    if undivided := [count for count in counts if count % size]:
        raise UsageError(f"engine.expert_model_parallel_size={size} must divide the model's {undivided[0]} experts.")


def layouts(workers: int) -> Iterator[dict[str, Any]]:
    """Yield combinations of expert parallelism, activation checkpointing, Ulysses and offloading, the fastest first."""
    offloads: tuple[dict[str, Any], ...] = ({}, {"optimizer_offload": True}, {"param_offload": True})
    splits = [size for size in (1, 2, 4, 8) if workers % size == 0]
    experts: tuple[dict[str, Any], ...] = ({}, {"expert_model_parallel_size": splits[-1]})
    for offload, split, recomputed, divided in itertools.product(offloads, splits, ("auto", True), experts):
        sizes = {"fsdp_size": None, "ulysses_sequence_parallel_size": split}
        yield sizes | {"activation_checkpointing": recomputed} | divided | offload
