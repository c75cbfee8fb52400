"""Lets unmodified megatron-core run on a CPU over gloo. Only Megatron's modules see the changed `torch`."""

import functools
import sys
from contextlib import contextmanager, nullcontext

import torch

_MAKERS = ("zeros", "ones", "tensor", "arange")


class _Changed:
    def __init__(self, real, **changes):
        vars(self).update(changes, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


class _Stream:
    """Or an event. A CPU has nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = synchronize = __init__

    def record_event(self):
        return self


def _placed(device, make, /, *args, **kwargs):
    return make(*args, **kwargs | ({"device": device} if str(kwargs.get("device")).startswith("cuda") else {}))


def _all_to_all_single(output, tensor, output_split_sizes=None, input_split_sizes=None, **kwargs):
    """Megatron turns the sizes into lists only where they are on a GPU."""
    sizes = (each.tolist() if torch.is_tensor(each) else each for each in (output_split_sizes, input_split_sizes))
    return torch.distributed.all_to_all_single(output, tensor, *sizes, **kwargs)


def _all_gather(outputs, tensor, group):
    """gloo takes only parts of one size, and experts' tensor parallelism has others."""
    outputs[group.rank()].copy_(tensor)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)


def _reduce_scatter(output, tensors, group):
    torch.distributed.all_reduce(total := torch.cat(tensors), group=group)
    output.copy_(total.split(list(map(len, tensors)))[group.rank()])


def on_meta():
    return on_cpu("meta")


@contextmanager
def on_cpu(device="cpu"):
    cuda = _Changed(
        torch.cuda,
        current_device=lambda: device,
        synchronize=lambda *_: None,
        Stream=_Stream,
        current_stream=_Stream,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
    )
    changed = _Changed(
        torch,
        cuda=cuda,
        distributed=_Changed(
            torch.distributed,
            all_to_all_single=_all_to_all_single,
            all_gather=_all_gather,
            reduce_scatter=_reduce_scatter,
        ),
        **{name: functools.partial(_placed, device, getattr(torch, name)) for name in _MAKERS},
    )
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("megatron.") and vars(module).get("torch") is torch
    ]
    for module in modules:
        module.torch = changed
    try:
        yield
    finally:
        for module in modules:
            module.torch = torch
