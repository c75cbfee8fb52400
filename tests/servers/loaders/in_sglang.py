"""SGLang's own model runner, with no scheduler or cache."""

import json
from importlib import import_module

import sglang_on_cpu
import torch
from sglang.benchmark import model_batch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.server_args import prepare_server_args
from starts import messages, run_all


class Loaded(Exception):
    pass


def stop(runner):
    raise Loaded(runner)


def start(job):
    arguments = prepare_server_args(job["words"])
    arguments.resolve_once()
    try:
        model_batch._load_rank_model(arguments, model_batch.PortArgs.init_new(arguments), 0, 0, False)
    except Loaded as loaded:
        (runner,) = loaded.args
    assert not type(runner.model).__name__.startswith("Transformers"), "SGLang could not import its own class"
    for stream in job["streams"]:
        runner.weight_updater.begin_weight_update()
        for message in messages(stream):
            named = [(json.dumps(message), torch.empty(0))]
            is_done, reason = runner.weight_updater.update_weights_from_tensor(named, "sglang_receiver.load")
            assert is_done, reason
        assert runner.weight_updater.end_weight_update(run_post_load=True) is None
    if job["adapter"]:
        adapter = LoRARef(lora_name="policy", lora_path=job["adapter"], pinned=False)
        answer = runner.load_lora_adapter(adapter)
        assert answer.success, answer.error_message
        runner.lora_manager.fetch_new_loras({adapter.lora_id})
    return runner.model


sglang_on_cpu.adapt()
import_module("sglang.srt.models.registry")  # once, for all forks
model_batch.ModelRunner.alloc_memory_pool = stop  # what follows needs each family's kernels
run_all(start)
