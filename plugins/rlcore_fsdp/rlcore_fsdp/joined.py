"""Fuses linear layers that share an input, such as q, k and v, because each product adds to a decoding step's time.

Their weights are moved side by side, and a compiled layer's graph is rewritten, so the model's code stays as it is.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from rlcore_fsdp.lora import unwrapped
from rlcore_fsdp.quantised import QuantisedLinear

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
    ("gate_proj", "up_proj"),
    ("o_proj",),
    ("down_proj",),
)


def place_side_by_side(layers: Iterable[nn.Module]) -> None:
    """Move the weights of layers that share an input into one contiguous allocation."""
    for module, names in itertools.product((module for layer in layers for module in layer.modules()), _SIBLINGS):
        children = [getattr(module, name, None) for name in names]
        linears = [linear for child in children for linear in _reading_the_input(child)]
        weights = [linear.weight for linear in linears if type(linear) is nn.Linear]
        if 1 < len(weights) == len(linears) and len({(weight.shape[1], weight.dtype) for weight in weights}) == 1:
            place_together(weights)


def place_together(weights: Sequence[Tensor]) -> None:
    """Move parameters into one allocation, one below the other."""
    if len(weights) > 1 and not are_side_by_side(weights):
        parts = torch.cat([weight.detach() for weight in weights]).split([len(weight) for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.data = part


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors, without a copy if they lie side by side. No gradient may pass through the result."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    if not are_side_by_side(tensors):
        return torch.cat(list(tensors))
    return first.as_strided((sum(tensor.shape[0] for tensor in tensors), *first.shape[1:]), first.stride())


def _reading_the_input(layer: Any) -> list[Any]:
    """Return the layer and its LoRA A matrices, except those whose rank would make the product unaligned and slow."""
    factors = [factor for factor in getattr(layer, "lora_A", {}).values() if factor.out_features % 8 == 0]
    return factors if isinstance(unwrapped(layer), QuantisedLinear) else [unwrapped(layer), *factors]


def join_linears(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Replace products with adjacent weights by one product, in a dynamo graph that needs no gradient."""
    graph, siblings = module.graph, defaultdict(list)
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.find_nodes(op="call_function", target=F.linear):
        if len(node.args) == 3 and node.args[1] in given:
            siblings[node.args[0], given[node.args[1]].untyped_storage().data_ptr()].append(node)
    for (source, _), nodes in siblings.items():
        weights = [given[node.args[1]] for node in nodes]
        if len(nodes) == 1 or not are_side_by_side(weights):
            continue
        with graph.inserting_before(nodes[0]):
            product = graph.call_function(_OPERATOR, (source, [node.args[1] for node in nodes]))
            parts = graph.call_function(torch.split, (product, [len(weight) for weight in weights], -1))
        for index, node in enumerate(nodes):
            with graph.inserting_before(node):
                part = graph.call_function(operator.getitem, (parts, index))
                part = part if node.args[2] is None else graph.call_function(operator.add, (part, node.args[2]))
                part = graph.call_function(torch.clone, (part,), {"memory_format": torch.contiguous_format})
            node.replace_all_uses_with(part, propagate_meta=True)  # The compiler fuses the copy into its consumer.
            graph.erase_node(node)
    module.recompile()


def are_side_by_side(weights: Sequence[Tensor]) -> bool:
    """Return whether the tensors follow one another in one allocation."""
    storage = weights[0].untyped_storage()
    end = weights[0].data_ptr()
    for weight in weights:
        if weight.data_ptr() != end or not weight.is_contiguous():
            return False
        end += weight.nbytes
    return end <= storage.data_ptr() + storage.nbytes()


@torch.library.custom_op("rlcore_fsdp::joined_linear", mutates_args=())
def _joined_linear(source: Tensor, weights: list[Tensor]) -> Tensor:
    if not are_side_by_side(weights):  # Compiled code is reused for every model of this shape.
        return torch.cat([F.linear(source, weight) for weight in weights], -1)
    return F.linear(source, joined(weights))


@_joined_linear.register_fake
def _(source: Tensor, weights: list[Tensor]) -> Tensor:
    return source.new_empty(*source.shape[:-1], sum(weight.shape[0] for weight in weights))


_OPERATOR = torch.ops.rlcore_fsdp.joined_linear.default
