"""What the engine will hold on a device, and the options that make it hold less."""

import itertools
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from rlcore.logprobs import chunk_size
from rlcore.model import Estimate, Job, Widths, token_budget
from rlcore_megatron.architectures import Architecture
from rlcore_megatron.layout import check_workers, fitted, stages_of
from rlcore_megatron.options import Options


def values_a_token(sizes: dict[str, Any], options: Options, trains: bool, uses_te: bool) -> float:
    """Those that a rank keeps for the backward pass. `sizes` are fields of Megatron's TransformerConfig."""
    hidden, inner, layers = sizes["hidden_size"], sizes["ffn_hidden_size"], sizes["num_layers"]
    if sizes.get("num_moe_experts"):
        routed = sizes["moe_ffn_hidden_size"] + hidden * options.expert_tensor_parallel_size // 2
        inner = sizes["moe_router_topk"] * routed + (sizes.get("moe_shared_expert_intermediate_size") or 0)
    is_latent = sizes.get("multi_latent_attention")
    head = sizes["qk_head_dim"] + sizes["qk_pos_emb_head_dim"] if is_latent else sizes["kv_channels"]
    gathered = 0 if uses_te else 2 * (options.context_parallel_size - 1) * sizes["num_query_groups"]
    layer = 6 * hidden + (6 * sizes["num_attention_heads"] + gathered) * head + 5 * inner
    recomputed = options.activation_checkpointing or not trains
    return (layers * hidden + 2 * layer if recomputed else (layers + 1) * layer) / options.tensor_model_parallel_size


def estimate(options: Options, job: Job) -> Estimate:
    """Of a pipeline's first rank, which has the embedding, and all layers' worth of activations in flight."""
    config, widths, size = job.model.config, Widths.of(job.model.config), job.dtype.itemsize
    sizes = Architecture.of(config.model_type).settings(config)
    check_workers(options, job.workers)
    options = fitted(options, config, sizes, job.trains and not job.model.value_head)
    stages, pipeline = stages_of(options, sizes["num_layers"]), options.pipeline_model_parallel_size
    tensor, context = options.tensor_model_parallel_size, options.context_parallel_size

    total, head = job.model.parameters[0], widths.vocabulary * widths.hidden
    experts = sum(shape.numel() for name, shape in job.model.shapes.items() if ".experts." in name)
    heads = 1 if config.tie_word_embeddings else 2
    in_layers = experts / (options.expert_model_parallel_size * options.expert_tensor_parallel_size)
    in_layers += (total - experts - heads * head) / tensor
    own = in_layers * sum(map(len, stages[::pipeline])) / widths.layers + head * (1 if pipeline > 1 else heads) / tensor
    trained = job.model.parameters[1] * job.trains
    is_offloaded = options.optimizer_offload and not job.is_cpu
    weights = {"weights": own * size}
    resident = {"optimiser": (8 + 4 * (size != 4)) * trained / job.workers * (not is_offloaded)}
    resident |= {} if options.param_offload and not job.is_cpu else weights

    uses_te = find_spec("transformer_engine") if options.transformer_engine == "auto" else options.transformer_engine
    token = size * values_a_token(sizes, options, job.trains, bool(uses_te))
    gradients = 4 * own * trained / total
    free = job.free - sum((resident | weights).values()) - gradients
    budget = job.budget or context * token_budget(free, token, job.is_cpu)
    tokens = max(min(budget, job.tokens * tensor * pipeline * context / job.workers), job.longest) / context
    working = {
        "gradients": gradients,
        "activations": tokens * token,
        "logits": min(tokens * widths.vocabulary / tensor, chunk_size(job.is_cpu)) * 2 * size,
        "output layer's gradient": head / tensor * (4 + size) * (trained > head),
    }
    return Estimate(resident, working | ({} if "weights" in resident else weights))


def layouts(workers: int) -> Iterator[dict[str, Any]]:
    """Experts are spread first, then layers are recomputed, and only then are layers split."""
    powers = [2**power for power in range(workers.bit_length())]
    names = [f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "expert_model")]
    splits = sorted(itertools.product(powers[:4], powers[:5]), key=lambda pair: (pair[0] * pair[1], pair[1]))
    for offloaded, (tensor, pipeline), recomputed in itertools.product((False, True), splits, (False, True)):
        for expert in powers:
            saving = {"activation_checkpointing": recomputed, "optimizer_offload": offloaded}
            yield dict(zip(names, (tensor, pipeline, expert), strict=True)) | saving
