"""Manages Megatron's global process groups. The engines of a process share them, and the last one destroys them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import entry_points
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from rlcore import UsageError
from rlcore.contracts import Device
from rlcore.runtime import COLLECTIVE_TIMEOUT, some_process_group
from rlcore_megatron.layout import check_workers
from rlcore_megatron.options import Options

_NEEDED = ["tp", "pp", "cp", "dp", "dp_cp", "tp_cp", "tp_dp_cp", "embd", "ep", "expt_tp", "tp_ep", "expt_dp"]
_users: list[dict[str, Any]] = []  # This has the parallel sizes of each open engine.
_on_last = ExitStack()


@contextmanager
def process_groups(options: Options, device: Device) -> Iterator[ProcessGroupCollection]:
    """Yield the groups, creating them for the first engine. Later engines must have the same parallel sizes."""
    sizes = {name: size for name, size in vars(options).items() if name.endswith("_parallel_size")}
    if _users and _users[0] != sizes:
        raise UsageError("Roles that share workers must have the same engine.*_parallel_size. Set colocate=false.")
    _users.append(sizes)
    try:
        if len(_users) == 1:
            _initialize(options, sizes, device)
        yield ProcessGroupCollection.use_mpu_process_groups(_NEEDED)
    finally:
        _users.pop()
        if not _users:
            _on_last.close()


def _initialize(options: Options, sizes: dict[str, Any], device: Device) -> None:
    check_workers(options, dist.get_world_size() if dist.is_initialized() else 1)
    if (kind := device.activate().type) != "cuda":
        adapters = entry_points(group="rlcore_megatron.devices", name=kind)
        if not adapters:
            raise UsageError(f"megatron-core needs NVIDIA GPUs, and this device is a {kind}. Set engine=fsdp.")
        _on_last.enter_context(adapters[kind].load()())
    _on_last.enter_context(some_process_group(device.collective_backend))

    known = set(dist.distributed_c10d._world.pg_map)
    virtual = options.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        **sizes | {"virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None},
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,
    )
    _on_last.callback(_destroy, [group for group in dist.distributed_c10d._world.pg_map if group not in known])

    # Partial sums in bf16 are enough to change which experts a token gets.
    matmul = torch.backends.cuda.matmul
    flag = "allow_bf16_reduced_precision_reduction"
    _on_last.callback(setattr, matmul, flag, getattr(matmul, flag))
    setattr(matmul, flag, False)


def _destroy(groups: list[dist.ProcessGroup]) -> None:
    parallel_state.destroy_model_parallel()
    for group in groups:
        if group in dist.distributed_c10d._world.pg_map:  # Older releases only forget a group, and leak its buffers.
            dist.destroy_process_group(group)
