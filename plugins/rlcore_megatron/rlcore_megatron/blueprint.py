"""All that the layers are built from, checked against the model before any of them is."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from rlcore import UsageError
from rlcore.contracts import EngineSetup, supports
from rlcore.fused_ops import checked_ops_of
from rlcore_megatron.architectures import Architecture
from rlcore_megatron.files import Files
from rlcore_megatron.options import Options

_SUPERVISED_ONLY = ("moe_aux_loss_coeff", "moe_router_bias_update_rate", "mtp_loss_scaling_factor")
_DIVIDES = {
    "tensor_model_parallel_size": {
        "num_attention_heads": "attention heads",
        "num_query_groups": "key-value heads",
        "ffn_hidden_size": "MLP units",
        "moe_shared_expert_intermediate_size": "units of shared experts",
    },
    "expert_model_parallel_size": {"num_moe_experts": "experts"},
    "expert_tensor_parallel_size": {"moe_ffn_hidden_size": "units in an expert"},
}


@dataclass
class Blueprint:
    options: Options
    setup: EngineSetup
    files: Files
    groups: ProcessGroupCollection
    device: torch.device

    def __post_init__(self) -> None:
        options, setup, model = self.options, self.setup, self.files.config
        self.architecture = Architecture.of(model.model_type)
        sizes = self.architecture.settings(model)
        if not sizes.get("num_moe_experts") and (setup.value_head or not setup.optim):  # it only inherits these
            self.options = options = replace(options, expert_model_parallel_size=1, expert_tensor_parallel_size=1)
        self._check_model(sizes)
        self._check_training(sizes)
        self.fused = checked_ops_of(setup.device, setup.dtype)
        # A device's patches may put in an imitation of Transformer Engine, which nothing here has checked.
        prefers_te = HAVE_TE and not supports(setup.device, "fused_ops")
        self.uses_te = prefers_te if options.transformer_engine == "auto" else options.transformer_engine
        if (self.uses_te and not HAVE_TE) or (options.fp8 and not self.uses_te):
            raise UsageError("engine.fp8 and engine.transformer_engine=true need transformer-engine. Install it.")
        # Not in a deterministic run: the compiler picks kernels by the first length it sees, which a resume changes.
        may_compile = supports(setup.device, "compile") and not torch.are_deterministic_algorithms_enabled()
        self.compiled = options.compile and may_compile
        self.predictors = self.files.predictor_layers if setup.optim and options.mtp_loss_scaling_factor else range(0)
        self.stages = self._stages(sizes["num_layers"])
        try:
            kind = MLATransformerConfig if sizes.get("multi_latent_attention") else TransformerConfig
            self.config = kind(**self._settings() | sizes)
        except (ValueError, AssertionError) as error:
            raise UsageError(f"megatron-core refuses this model with these engine options: {error}") from error
        # Only now, or Megatron would refuse stages that are uneven in other ways than its own.
        self.config.pipeline_model_parallel_size = options.pipeline_model_parallel_size
        if options.virtual_pipeline_model_parallel_size > 1:
            self.config.virtual_pipeline_model_parallel_size = options.virtual_pipeline_model_parallel_size

    def _settings(self) -> dict[str, Any]:
        options, dtype, virtual = self.options, self.setup.dtype, self.options.virtual_pipeline_model_parallel_size > 1
        return {
            **{key: getattr(options, key) for key in (*_DIVIDES, "context_parallel_size", "fp8")},
            **({"fp8_recipe": options.fp8_recipe} if options.fp8 else {}),
            "sequence_parallel": options.tensor_model_parallel_size > 1,
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
            "bf16": dtype == torch.bfloat16,
            "perform_initialization": False,
            "use_cpu_initialization": self.device.type != "cuda",  # the layers then name no device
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
            "disable_parameter_transpose_cache": True,  # or FP8 weights would outlive the step that changes them
            "calculate_per_token_loss": True,  # nothing then scales the loss or the gradient: shares are only added
            # Between two ranks that are each other's next and previous, batched messages cross, as do shapes.
            "variable_seq_lengths": not virtual,
            "batch_p2p_comm": not virtual,
            "overlap_p2p_comm": virtual,
            "microbatch_group_size_per_vp_stage": options.pipeline_model_parallel_size,
        }

    def _stages(self, layers: int) -> list[range]:
        count = self.options.stages
        # The last stages get the fewer layers, since the output layer is there.
        sizes = self.options.layers_per_stage or [(layers + count - 1 - stage) // count for stage in range(count)]
        if sum(sizes) != layers or 0 in sizes:
            raise UsageError(
                f"The model's {layers} layers cannot fill the pipeline's stages as {sizes}. "
                "Change engine.layers_per_stage, or use fewer stages."
            )
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))

    def _check_model(self, sizes: dict[str, Any]) -> None:
        model, rope = self.files.config, self.files.config.rope_parameters
        lacking = {
            f"the activation {model.hidden_act}": model.hidden_act != "silu",
            "sliding windows": "sliding_attention" in getattr(model, "layer_types", ["sliding_attention"])
            and getattr(model, "sliding_window", None),
            f"{rope['rope_type']} rotary embeddings": rope["rope_type"] in ("dynamic", "longrope"),
            "partial rotary embeddings": rope.get("partial_rotary_factor", 1) != 1,
        }
        for feature in filter(lacking.get, lacking):
            raise UsageError(f"engine=megatron cannot train a model with {feature}. Set engine=fsdp.")
        for key, divided in _DIVIDES.items():
            size = getattr(self.options, key)
            if size > 1 and not divided.keys() & sizes.keys():
                raise UsageError(f"engine.{key}={size} needs a model with experts. Unset it.")
            for name, words in divided.items():
                if (sizes.get(name) or 0) % size:
                    raise UsageError(f"engine.{key}={size} must divide the model's {sizes[name]} {words}. Change it.")

    def _check_training(self, sizes: dict[str, Any]) -> None:
        setup = self.setup
        if setup.routing_replay and not sizes.get("num_moe_experts"):
            raise UsageError("algorithm.routing_replay needs a model with experts. Unset it.")
        able = (sizes.get("num_moe_experts"), sizes.get("moe_router_enable_expert_bias"), self.files.predictors)
        for key, has, part in zip(_SUPERVISED_ONLY, able, ("experts", "an expert bias", "such layers"), strict=True):
            if setup.optim and getattr(self.options, key):
                if not setup.supervised or setup.model.lora_rank:
                    raise UsageError(f"engine.{key} is for supervised training of all weights. Set it to 0.")
                if not has:
                    raise UsageError(f"engine.{key} needs a model with {part} in its files. Set it to 0.")
