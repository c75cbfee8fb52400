"""Wraps a transformers model for the engine and the rollout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rlcore import UsageError
from rlcore.contracts import Device, DeviceCapability, supports
from rlcore.logprobs import Head
from rlcore.model import language_tower
from rlcore_fsdp import lora
from rlcore_fsdp.attention import IMPLEMENTATION, Attention, Layout, Softmax, Window, laid_out
from rlcore_fsdp.encoder import Encoder, MediaInputs
from rlcore_fsdp.expert_parallel import experts_in
from rlcore_fsdp.fused import fuse, speed_up_cpu_linears
from rlcore_fsdp.layers import Layers
from rlcore_fsdp.loading import Loader
from rlcore_fsdp.needs import LayerNeeds
from rlcore_fsdp.recurrent.mixers import Recurrence


class Transformer:
    """Maps tokens to hidden states, packed or padded. The output layer is separate, so logits can be chunked."""

    def __init__(self, loader: Loader, device: Device, dtype: torch.dtype) -> None:
        self.model = model = loader.model
        self.config = model.config.get_text_config()
        self.device = device.activate()
        self.dtype = dtype
        self.names = loader.names
        self.max_length = loader.settings.max_length
        self._language = language = language_tower(model)
        self.encoder = Encoder(model, loader.settings, self.device) if loader.takes_media else None

        # rlcore_fsdp.probe sets these four.
        self.has_plain_head = False
        self.needs = LayerNeeds()
        self.why_padded: str | None = "it has not been tried"  # This is None if the model can be packed.
        self.batchable_length: float = math.inf  # On the padded path, a longer sequence trains alone.

        grouped = supports(device, DeviceCapability.GROUPED_MM) and dtype == torch.bfloat16
        language.config._experts_implementation = "grouped_mm" if grouped else "eager"
        fuse(model, device, grouped, routed=loader.changes_experts)
        if loader.changes_experts and not all("forward" in vars(module) for module in experts_in(model)):
            raise UsageError(
                "model.path computes its experts in a way of its own, so they can neither be quantised nor get "
                "adapters. Unset model.quantization, and remove experts from model.lora_targets."
            )
        loader.quantise(supports(device, DeviceCapability.TRITON), grouped)
        if self.device.type == "cpu":
            speed_up_cpu_linears(model)
        if self.config.model_type == "gemma4_text" and not self.config.num_kv_shared_layers:
            for module in language.modules():
                # No layer reads them, and storing them would need a separate compilation.
                if getattr(module, "store_full_length_kv", False):
                    module.store_full_length_kv = False
        if getattr(self.config, "output_router_logits", False):
            # transformers would compute a balance loss that nothing reads, from logits that Triton layers do not give.
            self.config.output_router_logits = False
        self.layers = Layers(language)
        self._has_tried_triton = False
        if language._can_compile_fullgraph:
            # A loop over the chosen experts reads results on the host, which no graph can hold.
            self.layers.static = {layer for layer in self.layers.modules if grouped or not experts_in(layer)}
        softcapped = getattr(self.config, "attn_logit_softcapping", None)  # torch's fused attention has no soft cap.
        self._own_attention = "eager" if softcapped else language.config._attn_implementation
        self.unpack()

    @property
    def packs(self) -> bool:
        """Whether the model can take several sequences in one row."""
        return self.why_padded is None

    @property
    def head(self) -> Head:
        """The output layer's weights, with the scale and the soft cap that the model applies to its logits."""
        linear, config = self.model.get_output_embeddings(), self.config
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return Head(linear.weight, linear.bias, scale, softcap, **lora.factors_of(linear))

    def packed(
        self,
        ids: Tensor,
        positions: Tensor,
        layout: Layout,
        recurrence: Recurrence | None,
        compiled: bool = False,
        recomputed: bool = False,
        media: MediaInputs | None = None,
        read: Tensor | None = None,
    ) -> Tensor:
        """Return the hidden states, [tokens, hidden], of a row of many sequences.

        With `read`, only the states of those tokens are right, since the last layer may skip the others.
        """
        self.prepare_packed(compiled, recomputed, recurrence, read)
        # Without a mask, transformers would wait for the device to search the positions for restarts. For recurrent
        # layers it would wait to search a mask of two dimensions for padding.
        mask = torch.ones_like(ids[None], dtype=torch.bool)
        inputs: dict[str, Any] = {"attention_mask": mask[None] if self.layers.has_mixers else mask}
        if getattr(self.config, "num_kv_shared_layers", 0):
            # Given a number, Gemma 4 would slice the masks, which are not tensors.
            inputs["logits_to_keep"] = slice(None)
        with laid_out(lambda window: self._attention(layout, window, positions)):
            if self.encoder:
                return self._with_media(ids, media.positions if media else positions.expand(3, -1), media, inputs)
            return self._hidden(lambda: self.logits(ids[None], position_ids=positions[None], **inputs))[0]

    def padded(self, ids: Tensor, mask: Tensor | None = None, recomputed: bool = False) -> Tensor:
        """Run a batch through transformers' own code. Return hidden states if the head is plain, and else logits."""
        self.unpack(recomputed)
        mask = torch.ones_like(ids) if mask is None else mask
        if self.has_plain_head:
            return self._hidden(lambda: self.logits(ids, attention_mask=mask))
        return self.logits(ids, attention_mask=mask)

    def prepare_packed(
        self, compiled: bool, recomputed: bool = False, recurrence: Recurrence | None = None, read: Tensor | None = None
    ) -> None:
        """Switch the layers to rlcore's attention. They stay so after the pass, for activation checkpointing."""
        self._language.config._attn_implementation = IMPLEMENTATION
        self.layers.prepare(compiled, recomputed, recurrence, read)

    def use_triton_layers(self, device: Device, are_loaded: bool) -> None:
        """Make compiled passes use Triton layers, if this model has any that pass their trial.

        If the weights `are_loaded` and not sharded, those that are multiplied together are moved next to each other.
        """
        if self.packs and supports(device, DeviceCapability.TRITON):
            from rlcore_fsdp.triton_layers import trial

            if not self._has_tried_triton:  # An engine and the rollout that shares its model both call this.
                self._has_tried_triton = True
                trial.adopt(self, device)
            if are_loaded:
                for layer in self.layers.on_triton.values():
                    layer.place_side_by_side()

    def unpack(self, recomputed: bool = False) -> None:
        """Switch the model back to transformers' own attention and recurrence."""
        self._language.config._attn_implementation = self._own_attention
        self.layers.prepare(False, recomputed, None)

    def logits(self, ids: Tensor, **inputs: Any) -> Tensor:
        """Run the whole model without a KV cache, and return its logits."""
        return self.model(input_ids=ids, use_cache=False, **inputs).logits

    def _attention(self, layout: Layout, window: Window, positions: Tensor) -> Attention:
        if self.encoder:
            window = replace(window, whole_images=self.encoder.family.sees_whole_images(window))
        if getattr(self.config, "attn_temperature_tuning", False) and not window.size:
            return _RescaledQueries.for_llama4(layout(window), positions, self.config)
        return layout(window)

    def _with_media(self, ids: Tensor, positions: Tensor, media: MediaInputs | None, inputs: dict[str, Any]) -> Tensor:
        """Call the language model directly, since the whole model would treat every image token as part of an image."""
        assert self.encoder
        embedded, more = self.encoder.family.embed(ids[None])
        if media:
            features, *deep = media.features.to(embedded.dtype).split(embedded.shape[2], 1)
            embedded = embedded.index_copy(1, media.places, features[None])
            if deep:
                more["visual_pos_masks"] = torch.zeros_like(ids[None], dtype=torch.bool).index_fill(1, media.places, 1)
                more["deepstack_visual_embeds"] = deep
        more["position_ids"] = positions[:, None] if self.encoder.family.has_grid else positions[:1]
        return self._language(inputs_embeds=embedded, use_cache=False, **inputs, **more)[0][0]

    def _hidden(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run `forward` and return the output layer's input, without computing any logits."""
        taken = []

        def take(module: nn.Module, args: tuple[Tensor]) -> Tensor:
            taken.append(args[0])
            return args[0][:, :0]

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            forward()
        return taken[0]


@dataclass
class _RescaledQueries:
    inner: Attention
    factors: Tensor  # [tokens]

    @classmethod
    def for_llama4(cls, inner: Attention, positions: Tensor, config: Any) -> "_RescaledQueries":
        """Correct Llama 4's global layers, which scale a query by its index in the row instead of its position."""

        def scale(places: Tensor) -> Tensor:
            return ((places + 1) // config.floor_scale).float().log1p() * config.attn_scale + 1

        factors = scale(positions) / scale(torch.arange(len(positions), device=positions.device))
        torch._dynamo.maybe_mark_dynamic(factors, 0)
        return cls(inner, factors)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, softmax: Softmax) -> Tensor:
        return self.inner((queries * self.factors[:, None]).to(queries.dtype), keys, values, softmax)
