"""Shards a model's weights over many devices with FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlcore_fsdp.loading import Loader
from rlcore_fsdp.transformer import Transformer


class _Root(nn.Module):
    """FSDP gathers the embeddings and the output layer for this call, which also takes the log-probabilities."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return work()


class ShardedWeights:
    """Keeps trained shards in fp32, and all-gathers them in the compute dtype. It loads one layer at a time."""

    def __init__(self, loader: Loader, transformer: Transformer, fsdp_size: int, offload: bool) -> None:
        self._device = transformer.device
        self._dtype = transformer.dtype
        self.loss_scale = world = dist.get_world_size()  # FSDP takes the mean of the ranks' gradients, not their sum
        shape = {"replicas": world // fsdp_size, "shards": fsdp_size} if fsdp_size < world else {"shards": world}
        mesh = init_device_mesh(self._device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        self._shards = mesh.get_group("shards")
        placement = CPUOffloadPolicy(self._device.type != "cpu") if offload else OffloadPolicy()

        def shard(module: nn.Module, dtype: torch.dtype) -> None:
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    loader.fill(parameter, torch.float32 if parameter.requires_grad else dtype)
            precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=placement)

        self._root: Any = _Root(loader.model)
        wide: set[str] = set()
        if self._dtype != torch.float32:
            # FSDP gathers a unit in one dtype, so a module that stays in fp32, such as a router, is its own unit.
            for name, module in loader.model.named_modules():
                if (own := {key for key, _ in module.named_parameters(name)}) and own <= loader.kept_wide - wide:
                    shard(module, torch.float32)
                    wide |= own
        blocks = transformer.encoder.layers.modules if transformer.encoder else []
        for module in (*blocks, *transformer.layers.modules, self._root):
            shard(module, self._dtype)
        self._names = loader.names
        self.state = loader.names.tensors(loader.model)
        self.trained = {name: tensor for name, tensor in self.state.items() if tensor.requires_grad}

    def run(self, forward: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Call `forward` with the embeddings and the output layer all-gathered."""
        outputs = self._root(forward)
        if not torch.is_grad_enabled():
            self._root.reshard()  # FSDP would keep it gathered for a backward pass.
        return outputs

    def weight(self, name: str) -> Tensor:
        """All-gather a weight, in the dtype in which it is synced and saved."""
        tensor = self.state[name].detach()
        return self.whole(tensor if self._names.keeps_dtype(name) else tensor.to(self._dtype))

    def whole(self, tensor: Tensor) -> Tensor:
        """All-gather a DTensor onto the device, and return any other tensor unchanged."""
        return tensor.to(self._device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    def all_reduce_sum(self, value: Tensor) -> Tensor:
        """Sum a value over the ranks that shard one copy of the weights."""
        dist.all_reduce(total := value.to(self._device), group=self._shards)
        return total

    def all_reduce_max(self, count: int) -> int:
        """Return the largest count of any rank."""
        dist.all_reduce(largest := torch.tensor(count, device=self._device), dist.ReduceOp.MAX)
        return int(largest)

    def masters_changed(self) -> None:
        """Do nothing, since FSDP casts the master weights whenever it all-gathers them."""
