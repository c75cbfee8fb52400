"""Counts the FLOPs of a forward pass from a model's config. Only matrix products count."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlcore.episodes import Media
from rlcore.model.layer_shapes import layer_shapes


class Reach(NamedTuple):
    """The attention window of a layer, which is either sliding or chunked."""

    window: int = 0  # 0 means full attention.
    is_chunked: bool = False

    def pairs(self, length: int) -> float:
        """Count the query-key pairs that the layer computes in a sequence of that length."""
        if self.is_chunked and self.window:
            chunks, rest = divmod(length, self.window)
            return (chunks * self.window * (self.window + 1) + rest * (rest + 1)) / 2
        beyond = max(length - self.window, 0) if self.window else 0
        return (length * (length + 1) - beyond * (beyond + 1)) / 2


@dataclass(frozen=True)
class Flops:
    """The FLOPs of a model's forward pass, for each token and for each query-key pair."""

    token: float  # Each token costs this in the layers' weights and recurrent states.
    head: float  # Each predicted token costs this in the output layer.
    pair: dict[Reach, float]  # Each query-key pair costs this, summed over the layers of that reach.

    @classmethod
    def of(cls, model_config: Any) -> "Flops":
        """Compute the counts from a transformers config."""
        config = model_config.get_text_config()
        layers = layer_shapes(model_config)
        pair: Counter[Reach] = Counter()
        for layer in layers:
            if layer.attends:
                pair[Reach(layer.window, layer.is_chunked)] += 2 * (layer.queries + layer.outputs)
        token = 2 * sum(layer.weights + layer.state_products * layer.state for layer in layers)
        return cls(token, 2 * getattr(config, "hidden_size", 0) * getattr(config, "vocab_size", 0), dict(pair))

    def of_tokens(self, start: int, stop: int) -> float:
        """Return the FLOPs for a sequence's tokens from position `start` up to `stop`, without the output layer."""
        total = self.token * (stop - start)
        for reach, flops in self.pair.items():
            total += flops * (reach.pairs(stop) - reach.pairs(start))
        return total


def encoder_flops(model_config: Any, media: Media) -> float:
    """Return the vision encoder's FLOPs for one image or video.

    A patch attends within its image, its frame, its tile or its window.
    """
    config = model_config.vision_config
    hidden = getattr(config, "embed_dim", config.hidden_size)
    layers = getattr(config, "depth", 0) or config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or int(config.mlp_ratio * hidden)
    has_any_size = model_config.model_type in ("gemma4", "mistral3")
    if hasattr(config, "depth"):  # Qwen's encoders have this.
        reach = media.patches / -(-media.size[0] // config.temporal_patch_size)
    else:
        reach = media.patches if has_any_size else (config.image_size // config.patch_size) ** 2
    is_windowed = hasattr(config, "fullatt_block_indexes")
    full = len(config.fullatt_block_indexes) if is_windowed else layers
    window = min((config.window_size // config.patch_size) ** 2, reach) if is_windowed else 0
    mlp_matrices = 3 if is_windowed or has_any_size else 2  # Those encoders have a gated MLP.
    weights = layers * hidden * (4 * hidden + mlp_matrices * inner)
    return media.patches * (2 * weights + 4 * hidden * (full * reach + (layers - full) * window))
