"""Collects the settings that the layers are built from, and checks them against the model first."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from rlcore import UsageError
from rlcore.contracts import DeviceCapability, EngineSetup, supports
from rlcore.fused_ops import checked_ops_of
from rlcore.runtime import may_compile
from rlcore_megatron.architectures import Architecture
from rlcore_megatron.delta_rule import choose_rule
from rlcore_megatron.files import Files
from rlcore_megatron.layout import DIVIDES, fitted, stages_of
from rlcore_megatron.options import Options

_SUPERVISED_ONLY = ("moe_aux_loss_coeff", "moe_router_bias_update_rate", "mtp_loss_scaling_factor")


@dataclass
class Blueprint:
    """Holds the options, files and process groups of one engine, and derives Megatron's TransformerConfig."""

    options: Options
    setup: EngineSetup
    files: Files
    groups: ProcessGroupCollection
    device: torch.device

    def __post_init__(self) -> None:
        setup = self.setup
        model = self.files.config
        self.architecture = Architecture.of((self.files.outer_config or model).model_type)
        sizes = self.architecture.settings(model)
        self.options = options = fitted(
            self.options, model, self.architecture, bool(setup.optim) and not setup.value_head
        )
        self._check_training(sizes)
        self.fused = checked_ops_of(setup.device, setup.dtype)
        # A device's patches may install an imitation of Transformer Engine, which is untested here.
        prefers_te = HAVE_TE and not supports(setup.device, DeviceCapability.FUSED_OPS)
        self.uses_te = prefers_te if options.transformer_engine == "auto" else options.transformer_engine
        if (self.uses_te and not HAVE_TE) or (options.fp8 and not self.uses_te):
            raise UsageError("engine.fp8 and engine.transformer_engine=true need transformer-engine. Install it.")
        self.compiled = options.compile and may_compile(setup.device)
        self.predictors = self.files.predictor_layers if setup.optim and options.mtp_loss_scaling_factor else range(0)
        self.stages = stages_of(options, sizes["num_layers"])
        try:
            kind = MLATransformerConfig if sizes.get("multi_latent_attention") else TransformerConfig
            self.config = kind(**self._settings() | sizes)
        except (ValueError, AssertionError) as error:
            raise UsageError(f"megatron-core refuses this model with these engine options: {error}") from error
        # These are set afterwards, because Megatron's own check refuses most uneven stages.
        self.config.pipeline_model_parallel_size = options.pipeline_model_parallel_size
        if options.virtual_pipeline_model_parallel_size > 1:
            self.config.virtual_pipeline_model_parallel_size = options.virtual_pipeline_model_parallel_size
        if any(sizes.get("linear_attention_freq", ())):
            heads = sizes["linear_num_value_heads"] // options.tensor_model_parallel_size
            head_sizes = (sizes["linear_key_head_dim"], sizes["linear_value_head_dim"])
            self.delta_rule = choose_rule(self.device, setup.dtype, heads, *head_sizes)

    def _settings(self) -> dict[str, Any]:
        options = self.options
        dtype = self.setup.dtype
        virtual = self.options.virtual_pipeline_model_parallel_size > 1
        return {
            **{key: getattr(options, key) for key in (*DIVIDES, "context_parallel_size", "fp8")},
            **({"fp8_recipe": options.fp8_recipe} if options.fp8 else {}),
            "sequence_parallel": options.tensor_model_parallel_size > 1,
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
            "bf16": dtype == torch.bfloat16,
            "perform_initialization": False,
            "use_cpu_initialization": self.device.type != "cuda",  # The layers then name no device.
            "normalization": "RMSNorm",
            "gated_linear_unit": True,
            "activation_func": F.silu,
            "add_bias_linear": False,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "bias_activation_fusion": self.compiled,
            "moe_token_dispatcher_type": "alltoall",
            "moe_grouped_gemm": self.uses_te,
            "moe_permute_fusion": self.uses_te,
            "disable_parameter_transpose_cache": True,  # Cached FP8 weights would outlive the step that changes them.
            "calculate_per_token_loss": True,  # Megatron then scales neither the loss nor the gradient.
            # If two ranks are each other's next and previous stage, batched messages and shapes get mixed up.
            "variable_seq_lengths": not virtual,
            "batch_p2p_comm": not virtual,
            "overlap_p2p_comm": virtual,
            "microbatch_group_size_per_vp_stage": options.pipeline_model_parallel_size,
        }

    def _check_training(self, sizes: dict[str, Any]) -> None:
        setup = self.setup
        if setup.routing_replay and not sizes.get("num_moe_experts"):
            raise UsageError("algorithm.routing_replay needs a model with experts. Unset it.")
        able = (sizes.get("num_moe_experts"), sizes.get("moe_router_enable_expert_bias"), self.files.predictors)
        parts = ("experts", "an expert bias", "multi-token layers of DeepSeek-V3's kind")
        for key, has, part in zip(_SUPERVISED_ONLY, able, parts, strict=True):
            if setup.optim and getattr(self.options, key):
                if not setup.supervised or setup.model.lora_rank:
                    raise UsageError(f"engine.{key} is for supervised training of all weights. Set it to 0.")
                if not has:
                    raise UsageError(f"engine.{key} needs a model with {part} in its files. Set it to 0.")
