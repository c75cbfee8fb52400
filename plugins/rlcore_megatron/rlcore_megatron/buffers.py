"""Wraps Megatron's flat buffers of weights and fp32 gradients, of which each data-parallel rank updates a shard."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import Tensor

from rlcore_megatron.blueprint import Blueprint
from rlcore_megatron.offload import release_cached_memory
from rlcore_megatron.placement import Placed
from rlcore_megatron.stage import Stage


class Shard(NamedTuple):
    """A shard is the elements of a tensor, from `start` on, that this rank updates. It may be empty."""

    placed: Placed
    start: int
    weight: Tensor  # A view into the model's weight.
    gradient: Tensor  # A view into the gradient buffer, which is complete only after `reduce`.


class Buffers:
    """Owns the gradient buffers of this rank's stages, and runs the collectives of the distributed optimiser."""

    def __init__(self, stages: Sequence[Stage], trained: Sequence[Placed], blueprint: Blueprint) -> None:
        self._groups = blueprint.groups
        self._is_clear = True
        self._is_reduced = False
        self._shared = [s.embedding.weight for s in stages if s.shares_embedding and s.embedding.weight.requires_grad]
        for weight in self._shared:
            weight.shared_embedding = True  # It gets its own bucket, and so the same shards on both stages.
        for each in trained:
            # Megatron uses this flag to mark parameters outside the experts.
            each.tensor.allreduce = not each.is_expert
        self._wrappers = [_wrapped(stage) for stage in stages]
        self._flat = [flat for each in self._wrappers for flat in (*each.buffers, *each.expert_parallel_buffers)]
        self._whole = [each.tensor.main_grad.view(-1) for each in trained if not each.split]
        self.shards = list(self._shards(trained))
        self.clear()
        release_cached_memory(blueprint.device)  # The optimiser's tensors are allocated next.

    def prepare(self) -> None:
        """Make the gradient buffers ready for a backward pass, allocating them if they were freed."""
        if self._is_clear:
            for flat in self._flat:
                flat.grad_data.untyped_storage().resize_(flat.grad_data.nbytes)
        if self._is_clear or self._is_reduced:  # A reduced gradient stays on one rank, for the next reduction to add.
            kept = [(s.gradient, s.gradient.clone()) for s in self.shards if self._is_reduced and not s.placed.is_copy]
            for wrapper in self._wrappers:
                wrapper.zero_grad_buffer()
            for gradient, values in kept:
                gradient.copy_(values)
        self._is_clear = self._is_reduced = False

    def reduce(self) -> None:
        """Reduce the gradients over all ranks, so that each shard has its complete gradient."""
        if self._is_reduced:
            return
        self.prepare()
        if self._whole and self._groups.tp.size() > 1:  # Each tensor-parallel rank has seen other tokens or heads.
            dist.all_reduce(joined := torch.cat(self._whole), group=self._groups.tp)
            torch._foreach_copy_(self._whole, joined.split(list(map(len, self._whole))))
        for weight in self._shared:
            dist.all_reduce(weight.main_grad, group=self._groups.embd)
        for wrapper in self._wrappers:
            wrapper.finish_grad_sync()
        self._is_reduced = True

    def gather_weights(self) -> None:
        """All-gather the updated shards of the weights over the data-parallel ranks."""
        for wrapper in self._wrappers:
            wrapper.start_param_sync(force_sync=True)

    def clear(self) -> None:
        """Free the gradients' memory, which a rollout may use until the next update."""
        for flat in self._flat:
            flat.grad_data.untyped_storage().resize_(0)
        self._is_clear = True
        self._is_reduced = False

    def close(self) -> None:
        """Break a reference cycle through autograd, which Python's garbage collector cannot see."""
        for wrapper in self._wrappers:
            wrapper.grad_accs.clear()

    def _shards(self, trained: Sequence[Placed]) -> Iterator[Shard]:
        own: dict[Tensor, tuple[int, int]] = {}  # This rank's range of the buffer, in each tensor's bucket.
        for flat in self._flat:
            for bucket in flat.buckets:
                size = len(bucket.grad_data) // flat.data_parallel_group.size()
                first = bucket.grad_data.storage_offset() + flat.data_parallel_group.rank() * size
                own |= dict.fromkeys(bucket.params_list, (first, first + size))
        for each in trained:
            weight = each.tensor.detach().view(-1)
            gradient = each.tensor.main_grad.view(-1)
            start, stop = (max(bound - gradient.storage_offset(), 0) for bound in own[each.tensor])
            yield Shard(each, start, weight[start:stop], gradient[start:stop])


def _wrapped(stage: Stage) -> Any:
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    return DistributedDataParallel(stage.config, settings, stage)
