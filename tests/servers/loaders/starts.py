"""Runs in an engine's environment. Builds its models without a server, updates them, and saves what they hold."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

import torch


def run_all(start):
    """Each job in a fork, since an engine keeps its model's settings in globals, and takes long to import."""
    gc.freeze()  # engines collect often, which would copy all of a fork's memory
    for job in json.loads(Path(sys.argv[1]).read_text()):
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        try:
            os.environ.update(job["environment"])
            torch.save(tensors_of(start(job)), job["result"])
        except BaseException:
            torch.save(traceback.format_exc(), job["result"])
        os._exit(0)


def messages(stream):
    """A message for each tensor, which is the least that a bucket can hold."""
    buffer = Path(stream).with_suffix(".buffer")
    for name, tensor in torch.load(stream).items():
        buffer.write_bytes(tensor.flatten().view(torch.uint8).numpy().tobytes())
        size, dtype = tensor.nbytes, str(tensor.dtype).removeprefix("torch.")
        place = {"id": name, "file": str(buffer), "bytes": size}
        yield {"pieces": [[name, dtype, tensor.shape, 0, size, 0]], "bytes": size, "shared": [place], "last": False}
    yield {"pieces": [], "bytes": 0, "last": True}


def tensors_of(model):
    """Plain attributes too, since a layer may keep a tensor that it has derived from its weights."""
    found = {}
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            for index, each in enumerate(value if isinstance(value, list | tuple) else [value]):
                if isinstance(each, torch.Tensor) and each.is_floating_point():
                    found[f"{prefix}.{name}.{index}"] = torch.empty(each.shape).copy_(each.detach())
    return found
