"""The TRL side of grpo_step.py: WORKLOAD SETTING MODEL DATA OUT."""

import contextlib
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
import workloads
from datasets import Dataset
from peft import LoraConfig
from timed_run import ERROR_FILE
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from trl_settings import LIGER
from trl_timing import DEVICE, Timer, fast_settings
from workloads import WORKLOADS, Workload

BLOCK_TOKENS = 256  # This is the default size of a block of continuous batching's KV cache.


def train(workload: Workload, setting: str, model: str, data: Path, out: Path) -> None:
    generation = setting.removesuffix(LIGER)
    if setting.endswith(LIGER):
        check_liger(workload)
    timer = Timer(out)
    score = getattr(workloads, workload.reward)
    lengths = workload.lengths()

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        generated = list(map(len, completion_ids))
        timer.metrics = {
            "time/generate": timer.elapsed(),
            "tokens/generated": sum(generated),
            "compiled_graphs": counters["stats"]["unique_graphs"],
            "cuda_graph_skips": counters["inductor"]["cudagraph_skips"] if torch.cuda.is_available() else 0,
        }
        # Continuous batching only logs its errors, and returns the tokens that it has.
        if generated != lengths:
            raise RuntimeError(f"The responses have other lengths: {sum(generated)} tokens, for {sum(lengths)} asked.")
        if generation == "static-cache" and not timer.metrics["compiled_graphs"]:
            raise RuntimeError("transformers did not compile this model's decoding.")
        return score(completion_ids, **columns)

    config = trl.GRPOConfig(
        **fast_settings(out),
        **generation_settings(generation, workload),
        use_liger_kernel=setting.endswith(LIGER),
        beta=0.0,
        temperature=1.0,
        top_k=0,
        shuffle_dataset=False,
        num_train_epochs=1,
        num_generations=workload.samples,
        max_completion_length=workload.response_length,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // workload.trl_micro_batch,
    )
    rows = Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
    lora = LoraConfig(r=workload.lora_rank, target_modules="all-linear") if workload.lora_rank else None
    trainer = trl.GRPOTrainer(model, reward, config, rows, callbacks=[timer], peft_config=lora)
    if lora:  # peft makes adapters fp32, which is slower
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.to(DEVICE.dtype)
    speed_up_generation(trainer, setting, workload)
    force_lengths(trainer, workload)
    trainer.train()


def generation_settings(generation: str, workload: Workload) -> dict[str, Any]:
    """Return GRPOConfig's keys for a way to generate."""
    if generation == "plain":
        return {}
    if generation == "static-cache":
        return {"cache_implementation": "static"}
    on_gpu = torch.cuda.is_available()
    batching = {
        # Without flash-attn, transformers uses CUDA graphs only when told to.
        "use_cuda_graph": on_gpu and generation == "continuous-batching",
        # Without flash-attn, a batch's queries meet all of its keys under one mask, so large prefills waste work.
        "max_batch_tokens": 1024,
        # The KV cache is freed before training, so it may take more than the half of free memory that TRL allows.
        "max_memory_percent": 0.75 if on_gpu else 0.5,
    }
    # The cache is built and warmed up in every step, so one that fills the memory wastes time.
    # The releases of transformers count blocks differently where kinds of layers are mixed, so they size those.
    layer_types = getattr(transformers.AutoConfig.for_model(**workload.shape), "layer_types", None) or []
    if set(layer_types) <= {"full_attention"}:
        blocks = sum(math.ceil((workload.prompt_length + length) / BLOCK_TOKENS) for length in workload.lengths())
        batching["num_blocks"] = math.ceil(1.3 * blocks)  # The scheduler keeps a share of the blocks free.
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": batching}


def speed_up_generation(trainer: trl.GRPOTrainer, setting: str, workload: Workload) -> None:
    """Make the changes for which GRPOConfig has no key."""
    model = trainer.model
    # transformers would copy an expert's weights for each token that it decodes, which pays only in small batches.
    model._optimize_model_for_decode = contextlib.nullcontext
    if setting.startswith("plain"):
        generate_without_cudnn(model)
        if workload.median_length:  # The growing KV cache nearly fills an H100.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if setting.startswith("static-cache"):
        compile_decoding(trainer.generation_config)
        if setting.endswith(LIGER):
            generate_without_liger(model.get_base_model() if workload.lora_rank else model)


def compile_decoding(config: transformers.GenerationConfig) -> None:
    """Undo TRL's `disable_compile=True`. On a GPU, this also brings CUDA graphs."""
    config.disable_compile = False
    config.compile_config = transformers.CompileConfig()
    config.compile_config._compile_all_devices = True  # a CPU would otherwise run uncompiled


def generate_without_cudnn(model: transformers.PreTrainedModel) -> None:
    """Decode on torch's own attention kernels, because cuDNN builds a new one for each length of a growing KV cache."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    model.generate = sdpa_kernel(backends)(model.generate)


def check_liger(workload: Workload) -> None:
    """Stop where Liger would silently patch nothing, which would repeat the run without it."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if workload.shape["model_type"] not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise RuntimeError(f"Liger has no kernels for {workload.shape['model_type']}.")


def generate_without_liger(model: transformers.PreTrainedModel) -> None:
    """Keep Liger's kernels to training. Call this before `train`, which patches them in.

    Liger's rotary embedding cannot be compiled, so it would break decoding's graph in every layer. The compiler fuses
    norms and activations itself, and this way it finds in its cache what it compiled for the run without Liger.
    """
    modeling = sys.modules[type(model).__module__]
    own_rotary = modeling.apply_rotary_pos_emb
    generate = model.generate

    def generate_unpatched(*args: Any, **kwargs: Any) -> Any:
        liger_rotary = modeling.apply_rotary_pos_emb
        patched = [module for module in model.modules() if module._get_name().startswith("Liger")]
        liger_forwards = {module: vars(module).pop("forward") for module in patched}
        modeling.apply_rotary_pos_emb = own_rotary
        output = generate(*args, **kwargs)
        modeling.apply_rotary_pos_emb = liger_rotary
        for module, forward in liger_forwards.items():
            module.forward = forward
        return output

    model.generate = generate_unpatched


def force_lengths(trainer: trl.GRPOTrainer, workload: Workload) -> None:
    """Make each response exactly as long as the workload says."""
    lengths = workload.lengths()
    if workload.median_length and not trainer.use_transformers_continuous_batching:
        multiple = trainer.pad_to_multiple_of or 1  # TRL pads prompts on an H100
        start = math.ceil(workload.prompt_length / multiple) * multiple
        ends = start + torch.tensor(lengths, device=trainer.model.device)
        ending = functools.partial(end_at, ends)
        trainer.model.generate = functools.partial(trainer.model.generate, logits_processor=[ending])
        return

    # No response ends by chance, since this id cannot be sampled.
    trainer.eos_token_ids = [workload.shape["vocab_size"]]
    trainer.generation_config.eos_token_id = trainer.eos_token_ids
    add_request = ContinuousBatchingManager.add_request

    def add_with_length(manager: ContinuousBatchingManager, *, request_id: str, **request: Any) -> str | None:
        """Give a request its own limit, at which it leaves the batch. Its id holds its place among the prompts."""
        request["max_new_tokens"] = lengths[int(request_id.removeprefix("req_"))]
        return add_request(manager, request_id=request_id, **request)

    ContinuousBatchingManager.add_request = add_with_length


def end_at(ends: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    scores[:, -1] = torch.where(ends == ids.shape[1] + 1, 1e4, -1e4)  # the last id ends a response
    return scores


if __name__ == "__main__":
    name, setting, model, data, out = sys.argv[1:]
    Path(out).mkdir(parents=True, exist_ok=True)
    try:
        train(WORKLOADS[name], setting, model, Path(data), Path(out))
    except Exception as error:
        Path(out, ERROR_FILE).write_text(f"{type(error).__name__}: {error}".splitlines()[0][:200])
        raise
