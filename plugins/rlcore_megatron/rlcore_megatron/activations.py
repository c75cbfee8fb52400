"""Counts the values that a token keeps for the backward pass, from the tensors that each layer saves on a GPU."""

from dataclasses import dataclass
from typing import Any

from rlcore_megatron.options import Options

_SLACK = 1.08  # Micro-batches differ in size, so the allocator cannot reuse every block whole.


@dataclass(frozen=True)
class Activations:
    """Describes how the layers run. `sizes` are the fields of TransformerConfig that the architecture sets."""

    sizes: dict[str, Any]
    options: Options
    itemsize: int  # The bytes of a value in the compute dtype.
    trains: bool
    compiled: bool
    uses_te: bool

    @property
    def token_bytes(self) -> float:
        """The bytes that one token of a micro-batch takes on a rank, when the pipeline is full."""
        hidden = self.sizes["hidden_size"]
        layers = [self._layer(number) for number in range(self.sizes["num_layers"])]
        if self.options.activation_checkpointing or not self.trains:
            values = len(layers) * hidden * self.trains + 2 * max(layers)
        else:
            values = sum(layers) + max(layers)
        return _SLACK * values * self.itemsize / self.options.tensor_model_parallel_size

    def _layer(self, number: int) -> float:
        norms = 4 * self.sizes["hidden_size"]  # These are the inputs and outputs of two norms.
        return norms + self._attention() + self._feed_forward(number)

    def _attention(self) -> float:
        sizes = self.sizes
        is_latent = sizes.get("multi_latent_attention")
        head = sizes["qk_head_dim"] + sizes["qk_pos_emb_head_dim"] if is_latent else sizes["kv_channels"]
        queries = sizes["num_attention_heads"] * head
        keys = sizes["num_query_groups"] * head
        ranks = self.options.context_parallel_size
        gathered = 2 * ranks * keys if ranks > 1 and not self.uses_te else 0
        if is_latent:
            return 6 * queries + gathered
        repeated = 2 * queries - keys if self.itemsize == 4 else 0  # Only flash attention shares keys between heads.
        # The projection's output is kept, and so are the rotated queries and keys, and attention's output.
        return 3 * queries + 3 * keys + repeated + gathered

    def _feed_forward(self, number: int) -> float:
        sizes = self.sizes
        hidden = sizes["hidden_size"]
        kept = 3 if self.compiled else 4  # Fused SwiGLU keeps its two inputs, and the next layer its output.
        if not (sizes.get("num_moe_experts") and sizes["moe_layer_freq"][number]):
            return kept * sizes["ffn_hidden_size"]
        router = (hidden + 3 * sizes["num_moe_experts"]) * 4 / self.itemsize
        expert = (3 if self.compiled else 5) * sizes["moe_ffn_hidden_size"]
        routed = sizes["moe_router_topk"] * (expert + hidden * self.options.expert_tensor_parallel_size)
        return router + routed + kept * (sizes.get("moe_shared_expert_intermediate_size") or 0)
