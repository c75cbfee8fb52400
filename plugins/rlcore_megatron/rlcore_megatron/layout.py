"""Checks that the parallel sizes fit the workers and the model, without importing megatron-core."""

import itertools
from dataclasses import replace
from typing import Any

from rlcore import UsageError
from rlcore_megatron.architectures import Architecture
from rlcore_megatron.options import Options

DIVIDES = {
    "tensor_model_parallel_size": {
        "num_attention_heads": "attention heads",
        "num_query_groups": "key-value heads",
        "linear_num_key_heads": "key heads of linear attention",
        "ffn_hidden_size": "MLP units",
        "moe_shared_expert_intermediate_size": "units of shared experts",
    },
    "expert_model_parallel_size": {"num_moe_experts": "experts"},
    "expert_tensor_parallel_size": {"moe_ffn_hidden_size": "units in an expert"},
}


def check_workers(options: Options, world: int) -> None:
    """Raise UsageError unless the products of the parallel sizes divide the number of workers."""
    sizes = vars(options)
    for first, second in (("tensor_model", "context"), ("expert_tensor", "expert_model")):
        keys = [f"{kind}_parallel_size" for kind in (first, second, "pipeline_model")]
        if world % (sizes[keys[0]] * sizes[keys[1]] * sizes[keys[2]]):
            product = " x ".join(f"engine.{key}={sizes[key]}" for key in keys)
            raise UsageError(f"{product} must divide the number of workers, which is {world}.")


def fitted(options: Options, model: Any, architecture: Architecture, is_policy: bool) -> Options:
    """Return the options after checking them against the model.

    A dense model in a role other than the policy drops the expert-parallel sizes that it inherited.
    """
    sizes = architecture.settings(model)
    if not (is_policy or sizes.get("num_moe_experts")):
        options = replace(options, expert_model_parallel_size=1, expert_tensor_parallel_size=1)
    rope = model.rope_parameters
    lacking = {
        f"the activation {model.hidden_act}": model.hidden_act != "silu",
        "sliding windows": "sliding_attention" in getattr(model, "layer_types", ["sliding_attention"])
        and getattr(model, "sliding_window", None),
        f"{rope['rope_type']} rotary embeddings": rope["rope_type"] in ("dynamic", "longrope"),
        "partial rotary embeddings": rope.get("partial_rotary_factor", 1) != 1 and not architecture.partial_rotary,
    }
    if features := [feature for feature, is_used in lacking.items() if is_used]:
        raise UsageError(f"engine=megatron cannot train a model with {features[0]}. Set engine=fsdp.")
    if any(sizes.get("linear_attention_freq", ())):
        _check_recurrent(options)
    for key, divided in DIVIDES.items():
        size = getattr(options, key)
        if size > 1 and not divided.keys() & sizes.keys():
            raise UsageError(f"engine.{key}={size} needs a model with experts. Unset it.")
        for name, words in divided.items():
            if (sizes.get(name) or 0) % size:
                raise UsageError(
                    f"engine.{key}={size} must divide the model's {sizes[name]} {words}. Set it to a divisor of "
                    f"{sizes[name]}, and raise engine.pipeline_model_parallel_size if the model then does not fit."
                )
    return options


def _check_recurrent(options: Options) -> None:
    if options.context_parallel_size > 1:
        raise UsageError(
            "engine=megatron cannot split a sequence between ranks in a model with recurrent layers (Gated DeltaNet). "
            "Set engine.context_parallel_size=1. For long sequences, set engine.activation_checkpointing=true or "
            "raise engine.tensor_model_parallel_size."
        )
    if options.fp8:
        raise UsageError("engine=megatron cannot train recurrent layers (Gated DeltaNet) in FP8. Unset engine.fp8.")


def stages_of(options: Options, layers: int) -> list[range]:
    """Return the layer numbers of each pipeline stage, virtual ones included."""
    count = options.stages
    # The last stages get fewer layers, since the output layer is there.
    sizes = options.layers_per_stage or [(layers + count - 1 - stage) // count for stage in range(count)]
    if sum(sizes) != layers or 0 in sizes:
        raise UsageError(
            f"The model's {layers} layers cannot fill the pipeline's stages as {sizes}. "
            "Change engine.layers_per_stage, or use fewer stages."
        )
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
