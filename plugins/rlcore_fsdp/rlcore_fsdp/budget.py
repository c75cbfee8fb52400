"""Estimates how many tokens a micro-batch can hold."""

from rlcore.model import Widths
from rlcore_fsdp.estimating import activations_per_token, budget_beside_head
from rlcore_fsdp.transformer import Transformer


def token_budget(transformer: Transformer, free_bytes: int, recomputed: bool, compiled: bool) -> int:
    """Return the number of tokens whose activations and logits fit into `free_bytes`."""
    widths = Widths.of(transformer.config)
    values = activations_per_token(widths, recomputed, compiled)
    if not transformer.has_plain_head:
        values += 8 * widths.vocabulary
    if encoder := transformer.encoder:  # Assume that every token belongs to an image.
        config = encoder.family.config
        width = getattr(config, "embed_dim", None) or config.hidden_size
        blocks = len(encoder.layers.modules)
        trains = any(p.requires_grad for p in encoder.tower.parameters())
        # This counts hidden-size vectors for each patch. A block keeps about 26 of them.
        kept = 0 if not trains else blocks if recomputed else 26 * blocks
        values += encoder.family.patches_per_token * width * (kept + 2 * 26)
    return budget_beside_head(free_bytes, values * transformer.dtype.itemsize, widths, transformer.device.type == "cpu")
