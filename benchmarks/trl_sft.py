"""The TRL side of sft_speed.py: MODEL DATA OUT PACKS, the last for each micro-batch."""

import json
import sys
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from sft_speed import LONGEST
from trl_timing import Timer, fast_settings

PACKS_PER_STEP = 32

model, data, out, packs = sys.argv[1:]
timer = Timer(Path(out))


class Counting(trl.SFTTrainer):
    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        timer.metrics = {"tokens/total": sum(batch["input_ids"].numel() for batch in batches)}
        return batches, count


config = trl.SFTConfig(
    **fast_settings(Path(out)),
    packing=True,
    max_length=LONGEST,
    num_train_epochs=1,
    per_device_train_batch_size=int(packs),
    gradient_accumulation_steps=PACKS_PER_STEP // int(packs),
)
rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
Counting(model=model, args=config, train_dataset=rows, callbacks=[timer]).train()
