"""Caches are [blocks, heads, block size, head size]."""

from importlib import import_module

import torch
import torch.distributed as dist
import torch.nn.functional as F
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, logprob

from vllm_on_cpu.delta_net import linear_attention


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    is_real = slots >= 0
    blocks, places = slots[is_real] // key_cache.shape[2], slots[is_real] % key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[blocks, :, places] = new[: len(slots)][is_real]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **others):
    assert others["causal"] and not others["softcap"] and others["alibi_slopes"] is others["s_aux"] is None
    bounds, window = query_start_loc.tolist(), others["sliding_window"]
    for start, stop, length, blocks in zip(bounds, bounds[1:], seq_lens.tolist(), block_table, strict=False):
        if stop > start:
            positions = torch.arange(length)
            places = blocks[positions // key_cache.shape[2]].long(), slice(None), positions % key_cache.shape[2]
            q, k, v = (each.transpose(0, 1) for each in (query[start:stop], key_cache[places], value_cache[places]))
            distance = positions[start - stop :, None] - positions
            visible = (distance >= 0) & (distance < (window if window > 0 else length))
            mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=scale, enable_gqa=True)
            output[start:stop] = mixed[0].transpose(0, 1)


def experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, isa, unweighted=False):
    assert activation == "silu" and gate_up_bias is down_bias is None and not unweighted
    total = 0
    for index in range(len(down)):
        gate, up = F.linear(hidden, gate_up[index]).chunk(2, -1)
        total += F.linear(F.silu(gate) * up, down[index]) * (weights * (chosen == index)).sum(1, keepdim=True)
    output.copy_(total)


def with_local_experts(apply):
    """A GPU's kernels heed this map under expert parallelism, and the CPU's is not even given it."""

    def mapped(self, *, topk_ids, expert_map, **others):
        local = topk_ids if expert_map is None else expert_map[topk_ids.long()]
        return apply(self, topk_ids=local, expert_map=None, **others)

    return mapped


def gather_unequal(communicator, tensors, dim=0, sizes=None):
    """Data parallelism needs this and the next, which the CPU's communicator lacks."""
    dist.all_gather_object(found := [None] * communicator.world_size, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*found, strict=True)]


def scatter_sum(communicator, tensor, dim=-1, sizes=None):
    dist.all_reduce(total := tensor.clone(), group=communicator.cpu_group)
    return total.split(sizes or total.shape[dim] // communicator.world_size, dim)[communicator.rank_in_group]


class WholeRows:
    """vLLM's own Triton kernel, with one block for the whole vocabulary, since the interpreter pays by the block."""

    def __init__(self, kernel, maxima=None):
        self.kernel, self.maxima = kernel, maxima

    def __getitem__(self, grid):
        def launch(*args, **options):
            if self.maxima is not None:  # of the blocks that now never run
                args[self.maxima].fill_(-torch.inf)
            vocabulary = args[self.kernel.arg_names.index("vocab_size")]
            return self.kernel[grid[:1]](*args, **options | {"BLOCK_SIZE": 1 << (vocabulary - 1).bit_length()})

        return launch


_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_cache, attention
_cpu_ops.cpu_prepack_moe_weight, _cpu_ops.cpu_fused_moe = (lambda weight, isa: weight), experts
gdn_attention.cpu_gdn_attention_core = linear_attention
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_unequal, scatter_sum
gumbel._gumbel_sample_kernel = WholeRows(gumbel._gumbel_sample_kernel, maxima=2)
gumbel._temperature_kernel = WholeRows(gumbel._temperature_kernel)
logprob._topk_log_softmax_kernel = WholeRows(logprob._topk_log_softmax_kernel)
logprob._ranks_kernel = WholeRows(logprob._ranks_kernel)
topk_topp_sampler.HAS_TRITON = False  # it has the same in torch
cpu_moe = import_module("vllm.model_executor.layers.fused_moe.experts.cpu_moe")  # once its kernels are replaced
cpu_moe.CPUUnquantizedExperts.apply = with_local_experts(cpu_moe.CPUUnquantizedExperts.apply)
