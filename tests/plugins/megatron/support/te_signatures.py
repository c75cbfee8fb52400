"""Transformer Engine's Python interface, read from its source, with plain torch where it would run a kernel.

The package itself cannot be imported without a GPU. Here only the names that its source has exist, and every call
is bound to the signature that its source gives.
"""

import ast
import functools
import inspect
import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SOURCE = Path(sys.prefix, "transformer-engine")
calls = []  # of (name, arguments)


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "transformer_engine" and _file(name):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = functools.partial(_attribute, module.__name__)
        module.__version__ = next(SOURCE.glob("*.dist-info")).stem.partition("-")[2]


def _file(module):
    base = SOURCE / module.replace(".", "/")
    return next((file for file in (base / "__init__.py", base.with_suffix(".py")) if file.is_file()), None)


@functools.cache
def _attribute(module, name):
    package = module if _file(module).stem == "__init__" else module.rpartition(".")[0]
    for node in _statements(module):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return _function(node, name)
        if isinstance(node, ast.ClassDef) and node.name == name:
            return _class(node)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name and not name.startswith("__"):
            return MagicMock()
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            origin = resolve_name("." * node.level + (node.module or ""), package)
            if origin != module and _file(origin) and name in (alias.asname or alias.name, "*"):
                return getattr(__import__(origin, fromlist=["_"]), alias.name)
    if _file(f"{module}.{name}"):
        return __import__(f"{module}.{name}", fromlist=["_"])
    raise AttributeError(f"{module} has no {name}")


@functools.cache
def _statements(module):
    return ast.parse(_file(module).read_text()).body


def _function(node, name):
    arguments, scope = node.args, {}
    for argument in filter(lambda each: isinstance(each, ast.arg), ast.walk(arguments)):
        argument.annotation = None
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [each if isinstance(each, ast.Constant | None) else ast.Constant(None) for each in defaults]
    exec(f"def bare({ast.unparse(arguments)}): pass", scope)

    @functools.wraps(scope["bare"])
    def call(*args, **kwargs):
        bound = inspect.signature(scope["bare"]).bind(*args, **kwargs)
        bound.apply_defaults()
        calls.append((name, bound.arguments))
        return _IN_TORCH.get(name, lambda **_: None)(**bound.arguments)

    return call


def _class(node):
    members = {
        each.name: _function(each, f"{node.name}.{each.name}")
        for each in node.body
        if isinstance(each, ast.FunctionDef)
    }
    members = {name: member for name, member in members.items() if name in ("__init__", "forward") or name[0] != "_"}
    members |= {
        ast.unparse(each.targets[0]): ast.unparse(each.targets[0]) for each in node.body if isinstance(each, ast.Assign)
    }
    if "__init__" not in members and (
        fields := [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
    ):
        (init,) = ast.parse(f"def __init__(self, {', '.join(f'{field}=None' for field in fields)}): pass").body
        members["__init__"] = _function(init, f"{node.name}.__init__")
    return type(node.name, (nn.Module,) if f"{node.name}.forward" in _IN_TORCH else (), members)


def _module(self, **arguments):
    nn.Module.__init__(self)
    self.arguments = arguments


def _linear(self, in_features, out_features, params_dtype, tp_size, bias, num_gemms=None, **arguments):
    assert tp_size == 1
    _module(self, **arguments)
    for suffix in range(num_gemms) if num_gemms else [""]:
        setattr(self, f"weight{suffix}", nn.Parameter(torch.empty(out_features, in_features, dtype=params_dtype)))
        setattr(self, f"bias{suffix}", nn.Parameter(torch.empty(out_features, dtype=params_dtype)) if bias else None)
    self.use_bias, self.parallel_mode = bias, arguments["parallel_mode"]


def _grouped(self, inp, m_splits, **_):
    return torch.cat(
        [F.linear(rows, getattr(self, f"weight{index}")) for index, rows in enumerate(inp.split(m_splits))]
    )


def _attend(self, query_layer, key_layer, value_layer, cu_seqlens_q, qkv_format, attn_mask_type, **_):
    settings, heads = self.arguments, (query_layer, key_layer, value_layer)
    assert (qkv_format, attn_mask_type, cu_seqlens_q.dtype) == ("thd", "padding_causal", torch.int32)
    assert key_layer.shape[1:] == (settings["num_gqa_groups"], settings["kv_channels"][0])
    assert value_layer.shape[2] == settings["kv_channels"][1]
    runs = zip(*(each.transpose(0, 1).split(cu_seqlens_q.diff().tolist(), 1) for each in heads), strict=True)
    options = {"is_causal": True, "scale": settings["softmax_scale"], "enable_gqa": True}
    return torch.cat([F.scaled_dot_product_attention(*run, **options) for run in runs], 1).transpose(0, 1).flatten(1)


def _permute(inp, probs, routing_map, **_):
    experts, tokens = routing_map.T.nonzero().T
    return inp[tokens], probs[tokens, experts], tokens


def _sort_chunks(inp, split_sizes, sorted_index, **_):
    chunks = inp.split(split_sizes.tolist())
    return torch.cat([chunks[index] for index in sorted_index])


_IN_TORCH = {
    "Linear.__init__": _linear,
    "Linear.forward": lambda self, inp, **_: F.linear(inp, self.weight, self.bias),
    "GroupedLinear.__init__": _linear,
    "GroupedLinear.forward": _grouped,
    "DotProductAttention.__init__": _module,
    "DotProductAttention.forward": _attend,
    "Fp8Padding.__init__": _module,
    "Fp8Padding.forward": lambda inp, m_splits, **_: (inp, m_splits),
    "Fp8Unpadding.__init__": _module,
    "Fp8Unpadding.forward": lambda inp, **_: inp,
    "moe_permute_with_probs": _permute,
    "moe_unpermute": lambda inp, row_id_map, restore_shape, **_: inp.new_zeros(restore_shape).index_add(
        0, row_id_map, inp
    ),
    "moe_sort_chunks_by_index": _sort_chunks,
    "moe_sort_chunks_by_index_with_probs": lambda inp, probs, **sizes: (
        _sort_chunks(inp, **sizes),
        _sort_chunks(probs, **sizes),
    ),
    "fp8_autocast": lambda **_: nullcontext(),
    "checkpoint": lambda function, args, **_: checkpoint(function, *args, use_reentrant=True),
}
