"""Estimates the engine's memory on a device, and lists the options that reduce it."""

import itertools
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from rlcore.logprobs import chunk_size
from rlcore.model import Estimate, Job, Widths, token_budget
from rlcore_megatron.architectures import Architecture
from rlcore_megatron.layout import check_workers, fitted, stages_of
from rlcore_megatron.options import Options


def activations_per_token(sizes: dict[str, Any], options: Options, trains: bool, uses_te: bool) -> float:
    """Return the activation values that a rank keeps for one token. `sizes` are fields of TransformerConfig."""
    hidden = sizes["hidden_size"]
    inner = sizes["ffn_hidden_size"]
    layers = sizes["num_layers"]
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
    """Estimate the memory of the first pipeline rank, which has the embedding and the most activations in flight."""
    config = job.model.config
    widths = Widths.of(job.model.config)
    size = job.dtype.itemsize
    sizes = Architecture.of(config.model_type).settings(config)
    check_workers(options, job.workers)
    options = fitted(options, config, sizes, job.trains and not job.model.value_head)
    stages = stages_of(options, sizes["num_layers"])
    pipeline = options.pipeline_model_parallel_size
    tensor = options.tensor_model_parallel_size
    context = options.context_parallel_size

    total = job.model.parameters[0]
    head = widths.vocabulary * widths.hidden
    experts = sum(shape.numel() for name, shape in job.model.shapes.items() if ".experts." in name)
    heads = 1 if config.tie_word_embeddings else 2
    in_layers = experts / (options.expert_model_parallel_size * options.expert_tensor_parallel_size)
    in_layers += (total - experts - heads * head) / tensor
    own = in_layers * sum(map(len, stages[::pipeline])) / widths.layers + head * (1 if pipeline > 1 else heads) / tensor
    trained = job.model.parameters[1] * job.trains
    is_offloaded = options.optimizer_offload and not job.is_cpu
    weights = {"weights": own * size}
    resident = {"optimiser": (8 + 4 * (size != 4)) * trained / job.workers * (not is_offloaded)}
    if job.is_cpu or not options.param_offload:
        resident |= weights

    uses_te = find_spec("transformer_engine") if options.transformer_engine == "auto" else options.transformer_engine
    token = size * activations_per_token(sizes, options, job.trains, bool(uses_te))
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
    """Yield layouts that try expert parallelism first, then recomputation, then tensor and pipeline parallelism."""
    powers = [2**power for power in range(workers.bit_length())]
    names = [f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "expert_model")]
    splits = sorted(itertools.product(powers[:4], powers[:5]), key=lambda pair: (pair[0] * pair[1], pair[1]))
    for offloaded, (tensor, pipeline), recomputed in itertools.product((False, True), splits, (False, True)):
        for expert in powers:
            saving = {"activation_checkpointing": recomputed, "optimizer_offload": offloaded}
            yield dict(zip(names, (tensor, pipeline, expert), strict=True)) | saving
