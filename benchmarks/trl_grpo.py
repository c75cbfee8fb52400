"""The TRL side of grpo_step.py: WORKLOAD MODEL DATA OUT."""

import json
import sys
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from trl_timing import Timer, fast_settings
from workloads import WORKLOADS, odd_share

name, model, data, out = sys.argv[1:]
workload, timer = WORKLOADS[name], Timer(Path(out))
micro_batch = 8 if name == "long-prompt" else 16  # sequences. 16 long ones do not fit into 80 GB.


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    timer.metrics = {"time/generate": timer.elapsed(), "tokens/generated": sum(map(len, completion_ids))}
    return odd_share(completion_ids)


config = trl.GRPOConfig(
    **fast_settings(Path(out)),
    beta=0.0,
    num_train_epochs=1,
    num_generations=workload.samples,
    max_completion_length=workload.response_length,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=workload.prompts * workload.samples // micro_batch,
)
rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
trl.GRPOTrainer(model=model, reward_funcs=reward, args=config, train_dataset=rows, callbacks=[timer]).train()
