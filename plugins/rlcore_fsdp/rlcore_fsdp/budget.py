"""How many tokens a micro-batch can hold."""

import math

from rlcore_fsdp.transformer import Transformer

_CPU_LIMIT, _ACCELERATOR_LIMIT = 2048, 16384  # more would be no faster


def token_budget(transformer: Transformer, free_bytes: int, recomputed: bool) -> int:
    """A power of two, so that a small change in free memory seldom changes how a run is rounded."""
    config = transformer.config
    hidden, layers = config.hidden_size, max(len(transformer.layers.modules), 1)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list) else inner
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = (experts + 1) * ((getattr(config, "moe_intermediate_size", None) or inner) + hidden)
    attention = max((s.heads * (s.key_size + s.value_size) for s in transformer.attention_shapes), default=2 * hidden)
    layer = 8 * hidden + 3 * attention + 4 * inner  # values kept for the backward pass, a token
    values = layers * hidden + 2 * layer if recomputed else (layers + 1) * layer
    if not transformer.has_plain_head:
        values += 8 * config.vocab_size
    if encoder := transformer.encoder:  # as if every token were an image's
        width = getattr(encoder.config, "embed_dim", None) or encoder.config.hidden_size
        blocks, trains = len(encoder.layers.modules), any(p.requires_grad for p in encoder.tower.parameters())
        kept = 0 if not trains else blocks if recomputed else 26 * blocks  # widths a patch; a block has about 26
        values += encoder.patches_per_token * width * (kept + 2 * 26)
    tokens = 0.6 * free_bytes / (values * transformer.dtype.itemsize)
    limit = _CPU_LIMIT if transformer.device.type == "cpu" else _ACCELERATOR_LIMIT
    return min(2 ** int(math.log2(max(tokens, 256))), limit)
