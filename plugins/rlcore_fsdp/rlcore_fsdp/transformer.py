"""A transformers model as the engine and the rollout use it: tokens to hidden states, and a head apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.contracts import Device, supports
from rlcore.logprobs import Head
from rlcore.vision import takes_media
from rlcore_fsdp.attention import IMPLEMENTATION, Layout, laid_out
from rlcore_fsdp.encoder import Encoder, MediaInputs
from rlcore_fsdp.fused import fuse
from rlcore_fsdp.layers import Layers
from rlcore_fsdp.loading import Loader
from rlcore_fsdp.names import FileNames
from rlcore_fsdp.towers import language_tower


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    key_size: int
    value_size: int


class Transformer:
    def __init__(self, loader: Loader, device: Device, dtype: torch.dtype) -> None:
        model = loader.model
        self.model, self.config = model, model.config.get_text_config()
        self.device, self.dtype = device.activate(), dtype
        self._language = language = language_tower(model)
        self.layers, self.names = Layers(language), FileNames(model, loader.kept_wide)
        self.encoder = Encoder(model, loader.settings, self.device) if takes_media(model.config) else None
        # What rlcore_fsdp.probe finds out:
        self.has_plain_head = False
        self.attention_shapes: list[AttentionShape] = []  # in the order of the calls; none if it cannot be packed

        has_experts = any(hasattr(module, "has_gate") for module in model.modules())
        grouped = supports(device, "grouped_mm") and dtype == torch.bfloat16
        language.config._experts_implementation = "grouped_mm" if grouped else "eager"
        fuse(model, device, grouped)
        # A loop over the chosen experts reads results on the host, which no graph can hold.
        self.is_static = language._can_compile_fullgraph and (grouped or not has_experts)
        softcapped = getattr(self.config, "attn_logit_softcapping", None)  # which torch's fused attention lacks
        self._own_attention = "eager" if softcapped else language.config._attn_implementation
        self.unpack()

    @property
    def packs(self) -> bool:
        return bool(self.attention_shapes)

    @property
    def head(self) -> Head:
        linear, config = self.model.get_output_embeddings(), self.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return Head(linear.weight, linear.bias, scale, getattr(config, "final_logit_softcapping", None))

    def packed(
        self,
        ids: Tensor,
        positions: Tensor,
        layout: Layout,
        compiled: bool = False,
        recomputed: bool = False,
        media: MediaInputs | None = None,
    ) -> Tensor:
        """The hidden states, [tokens, hidden], of a row of many sequences."""
        self._language.config._attn_implementation = IMPLEMENTATION  # and stays so, for a recomputation
        self.layers.compiled, self.layers.recomputed = compiled and self.is_static, recomputed
        # Without a mask, transformers would wait for the device to search the positions for restarts.
        mask = torch.ones_like(ids[None], dtype=torch.bool)
        with laid_out(layout):
            if self.encoder:
                return self._with_media(ids, media.positions if media else positions.expand(3, -1), mask, media)
            return self._hidden(lambda: self.logits(ids, position_ids=positions[None], attention_mask=mask))

    def alone(self, ids: Tensor, recomputed: bool = False) -> Tensor:
        """One sequence through the model's own attention: hidden states if the head is plain, else logits."""
        self.unpack(recomputed)
        return self._hidden(lambda: self.logits(ids)) if self.has_plain_head else self.logits(ids)

    def unpack(self, recomputed: bool = False) -> None:
        """Lets the model run as transformers has it."""
        self._language.config._attn_implementation = self._own_attention
        self.layers.compiled, self.layers.recomputed = False, recomputed

    def logits(self, ids: Tensor, **inputs: Tensor) -> Tensor:
        return self.model(input_ids=ids[None], use_cache=False, **inputs).logits[0]

    def _with_media(self, ids: Tensor, positions: Tensor, mask: Tensor, media: MediaInputs | None) -> Tensor:
        """Not through the whole model, which would take every image token for a part of an image."""
        assert self.encoder
        embedded, inputs = self.model.get_input_embeddings()(ids[None]), dict[str, Any]()
        if media:
            features, *deep = media.features.to(embedded.dtype).split(embedded.shape[2], 1)
            embedded = embedded.index_copy(1, media.places, features[None])
            if deep:
                inputs = {
                    "visual_pos_masks": (~mask).index_fill(1, media.places, True),
                    "deepstack_visual_embeds": deep,
                }
        inputs["position_ids"] = positions[:, None] if self.encoder.has_grid else positions[:1]
        return self._language(inputs_embeds=embedded, attention_mask=mask, use_cache=False, **inputs)[0][0]

    def _hidden(self, forward: Callable[[], Tensor]) -> Tensor:
        """What the output layer is given. It computes on no token."""
        taken = []

        def take(module: nn.Module, args: tuple[Tensor]) -> Tensor:
            taken.append(args[0][0])
            return args[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            forward()
        return taken[0]
