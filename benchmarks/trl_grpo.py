"""The TRL side of grpo_step.py: WORKLOAD MODEL DATA OUT."""

import contextlib
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from trl_timing import DEVICE, Timer, fast_settings
from workloads import WORKLOADS, odd_share

name, model, data, out = sys.argv[1:]
workload, timer = WORKLOADS[name], Timer(Path(out))


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    timer.metrics = {"time/generate": timer.elapsed(), "tokens/generated": sum(map(len, completion_ids))}
    return odd_share(completion_ids)


def end_at(lengths: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    scores[:, -1] += 1e4 * (lengths == ids.shape[1] - workload.prompt_length + 1)  # the last id ends a response
    return scores


config = trl.GRPOConfig(
    **fast_settings(Path(out)),
    beta=0.0,
    num_train_epochs=1,
    num_generations=workload.samples,
    max_completion_length=workload.response_length,
    per_device_train_batch_size=workload.trl_micro_batch,
    gradient_accumulation_steps=workload.prompts * workload.samples // workload.trl_micro_batch,
)
rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
lora = LoraConfig(r=workload.lora_rank, target_modules="all-linear") if workload.lora_rank else None
trainer = trl.GRPOTrainer(model, reward, config, rows, callbacks=[timer], peft_config=lora)
if lora:  # peft makes adapters fp32, which is slower
    for parameter in trainer.model.parameters():
        parameter.data = parameter.data.to(DEVICE.dtype)
if workload.median_length:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # its growing cache nearly fills an H100
    ending = functools.partial(end_at, torch.tensor(workload.lengths(), device=trainer.model.device))
    trainer.model.generate = functools.partial(trainer.model.generate, logits_processor=[ending])
# transformers would copy an expert's weights for each token that it decodes, which pays only in small batches.
trainer.model._optimize_model_for_decode = contextlib.nullcontext
trainer.train()
