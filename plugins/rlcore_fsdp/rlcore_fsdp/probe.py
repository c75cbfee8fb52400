"""Finds out, by trying, which fast paths give a model's own results."""

import functools
import logging

import numpy as np
import torch
from torch import Tensor, nn

from rlcore import UsageError
from rlcore.batches import to_device
from rlcore_fsdp.attention import Attention, Unpackable
from rlcore_fsdp.names import ValueHead
from rlcore_fsdp.packing import Tree, pack
from rlcore_fsdp.transformer import AttentionShape, Transformer
from rlcore_fsdp.tree_attention import BlockedAttention

log = logging.getLogger("rlcore.fsdp")


def probe(transformer: Transformer, quiet: bool = False) -> None:
    transformer.has_plain_head = _has_plain_head(transformer)
    try:
        _check_config(transformer)
        transformer.attention_shapes = _try_packing(transformer)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = error if isinstance(error, Unpackable) else f"it fails on a packed row with {error!r}"
        if transformer.encoder:
            raise UsageError(
                f"A vision-language model must be packed, and model.path cannot be, because {reason}. Choose another."
            ) from error
        log.log(
            logging.DEBUG if quiet else logging.WARNING,
            "%s takes a slower path, without packing or continuous batching, because %s.",
            type(transformer.model).__name__,
            reason,
        )


@torch.no_grad()
def _has_plain_head(transformer: Transformer) -> bool:
    """Whether Head does all that the model does to its output layer's result, tried on a wide range."""
    linear = transformer.model.get_output_embeddings()
    if type(linear) is not nn.Linear:
        return isinstance(linear, ValueHead)
    ramp = torch.linspace(-100, 100, linear.out_features, device=transformer.device)
    with linear.register_forward_hook(lambda module, args, output: ramp.expand_as(output).clone()):
        logits = transformer.logits(torch.ones(2, dtype=torch.long, device=transformer.device))[-1]
    return logits.shape == ramp.shape and torch.allclose(logits.float(), transformer.head.shape(ramp), 1e-5, 1e-5)


def _check_config(transformer: Transformer) -> None:
    """What a short trial would not show."""
    config = transformer.config
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Unpackable(f"it has layers of {' and '.join(sorted(others))}")
    if getattr(config, "attention_chunk_size", None):
        raise Unpackable("it attends in chunks")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        raise Unpackable("its rotary embedding changes with the length of the input")
    if not transformer.has_plain_head:
        raise Unpackable("its output layer is not a plain linear one")


def _try_packing(transformer: Transformer) -> list[AttentionShape]:
    device = transformer.device
    draw = np.random.default_rng(0).integers(3, transformer.config.vocab_size, 16)
    tree, paths = pack([draw[:10], np.append(draw[:4], draw[10:])])
    path = max(paths, key=lambda path: path[-1])  # the branch that lies behind the other
    shapes: list[AttentionShape] = []

    def record(attend: Attention, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        shapes.append(AttentionShape(queries.shape[1], keys.shape[1], keys.shape[3], values.shape[3]))
        return attend(queries, keys, values, scale)

    def hidden(tree: Tree) -> Tensor:
        shapes.clear()
        ids, positions = to_device(tree.ids, device), to_device(tree.positions, device)
        row = transformer.packed(ids, positions, lambda w: functools.partial(record, BlockedAttention(tree, device, w)))
        return row[to_device(path, device)].float()

    embedded: list[Tensor] = []

    def watch(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), transformer.model.get_input_embeddings().register_forward_hook(watch):
        packed = hidden(tree)
        # Exact in any dtype: nothing may flow into a branch from the one that merely lies before it.
        (gradient,) = torch.autograd.grad(packed.sin().sum(), embedded[0])
    if not shapes:
        raise Unpackable("it does not use transformers' attention interface")
    if gradient[0, to_device(np.setdiff1d(np.arange(len(tree)), path), device)].any():
        raise Unpackable("it mixes neighbouring tokens outside attention")
    with torch.no_grad():
        if torch.equal(hidden(Tree(tree.ids, tree.positions // 2, tree.ends)), hidden(tree)):
            raise Unpackable("it takes no position ids")
        alone = transformer.alone(to_device(tree.ids[path], device)).float()
    error = (packed.detach() - alone).norm(dim=1) / alone.norm(dim=1).clamp(min=1e-30)  # a padding token's can be 0
    # In bf16, rounding alone can send a token to other experts.
    if not (error.max() < 1e-3 if transformer.dtype == torch.float32 else error.median() < 0.25):
        raise Unpackable("its results change when it is packed")
    return shapes
