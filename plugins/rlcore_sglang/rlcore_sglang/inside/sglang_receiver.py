"""This custom weight loader runs inside SGLang's workers, and gets its tensors from weight_receiver."""

import functools
import json
import re
from typing import Any

import torch
import torch.distributed as dist
from weight_receiver import Receiver

Named = tuple[str, torch.Tensor]
_halves: dict[str, Named] = {}


def load(model: Any, named_tensors: list[Named]) -> None:
    """Load the tensors of one message. The route takes only named tensors, so the message is an empty one's name."""
    ((text, _),) = named_tensors
    message = json.loads(text)
    receiver = _receiver(next(model.parameters()).device)
    if tensors := paired(receiver.receive(message), _halves, message.get("last", False)):
        model.load_weights(tensors)


def paired(tensors: list[Named], halves: dict[str, Named], is_last: bool) -> list[Named]:
    """Return the tensors to load now, holding back either down-projection of MLA until the other arrives.

    Some loaders fuse the two, and drop one that comes in a call of its own.
    """
    ready = []
    for name, tensor in tensors:
        if not (match := re.fullmatch(r"(.*)\.(?:q_a_proj|kv_a_proj_with_mqa)\.weight", name)):
            ready.append((name, tensor))
        elif match[1] in halves and halves[match[1]][0] != name:
            ready += [halves.pop(match[1]), (name, tensor)]
        else:
            halves[match[1]] = name, tensor.clone()  # A view would keep its whole buffer alive.
    while is_last and halves:  # The model has only one of the two.
        ready.append(halves.popitem()[1])
    return ready


@functools.cache
def _receiver(device: torch.device) -> Receiver:
    return Receiver(dist.get_rank(), device)
