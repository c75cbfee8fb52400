"""Sizes a started engine's micro-batches, by the same model of memory with which `rlcore check` plans."""

from typing import TYPE_CHECKING

from rlcore.model import Budget, Widths
from rlcore.weights import is_adapter
from rlcore_fsdp.estimating import Sizes, activations_per_token, micro_batch_budget
from rlcore_fsdp.expert_parallel import experts_in
from rlcore_fsdp.quantised import quantised_in
from rlcore_fsdp.transformer import Transformer

if TYPE_CHECKING:
    from rlcore_fsdp.engine import FsdpEngine


def sizes_of(transformer: Transformer, workers: int) -> Sizes:
    """Count a model's parameters. Call this before its experts are divided between ranks."""
    model = transformer.model
    stacks = [(each.packed.shape[:-1].numel(), each.packing) for each in quantised_in(model)]
    return Sizes(
        Widths.of(transformer.config),
        weight_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        trained=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        has_adapters=any(map(is_adapter, transformer.names.views)),
        expert_bytes=sum(parameter.nbytes for module in experts_in(model) for parameter in module.parameters()),
        largest_quantised=max((count * each.height * each.width for count, each in stacks), default=0),
        is_tied=bool(getattr(model, "all_tied_weights_keys", None)),
        itemsize=transformer.dtype.itemsize,
        workers=workers,
        is_cpu=transformer.device.type == "cpu",
    )


def token_budget(engine: "FsdpEngine", sizes: Sizes, free_bytes: float, compiled: bool) -> Budget:
    """Return the size of a micro-batch, given the memory that is free once the engine has loaded."""
    costs = (_values_per_token(engine.transformer, sizes, recomputed, compiled) for recomputed in (False, True))
    return micro_batch_budget(engine, sizes, free_bytes, *(values * sizes.itemsize for values in costs))


def _values_per_token(transformer: Transformer, sizes: Sizes, recomputed: bool, compiled: bool) -> int:
    values = activations_per_token(sizes.widths, recomputed, compiled, transformer.layers.are_all_on_triton)
    if not transformer.has_plain_head:
        values += 8 * sizes.widths.vocabulary
    if encoder := transformer.encoder:  # Assume that every token belongs to an image.
        config = encoder.family.config
        width = getattr(config, "embed_dim", None) or config.hidden_size
        blocks = len(encoder.layers.modules)
        trains = any(p.requires_grad for p in encoder.tower.parameters())
        # This counts hidden-size vectors for each patch. A block keeps about 26 of them.
        kept = 0 if not trains else blocks if recomputed else 26 * blocks
        values += encoder.family.patches_per_token * width * (kept + 2 * 26)
    return values
