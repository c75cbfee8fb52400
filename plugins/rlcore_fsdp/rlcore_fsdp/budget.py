"""How many tokens a micro-batch can hold."""

from rlcore.model import Widths
from rlcore_fsdp.estimating import budget_beside_head, values_a_token
from rlcore_fsdp.transformer import Transformer


def token_budget(transformer: Transformer, free_bytes: int, recomputed: bool, compiled: bool) -> int:
    widths = Widths.of(transformer.config)
    values = values_a_token(widths, recomputed, compiled)
    if not transformer.has_plain_head:
        values += 8 * widths.vocabulary
    if encoder := transformer.encoder:  # as if every token were an image's
        config = encoder.family.config
        width = getattr(config, "embed_dim", None) or config.hidden_size
        blocks, trains = len(encoder.layers.modules), any(p.requires_grad for p in encoder.tower.parameters())
        kept = 0 if not trains else blocks if recomputed else 26 * blocks  # widths a patch; a block has about 26
        values += encoder.family.patches_per_token * width * (kept + 2 * 26)
    return budget_beside_head(free_bytes, values * transformer.dtype.itemsize, widths, transformer.device.type == "cpu")
