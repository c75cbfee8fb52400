"""Times the transports on Qwen3-0.6B's weights in bf16, to a receiver in a second process that loads them.

python benchmarks/weight_sync.py [cpu|cuda]

Each tensor is copied before it is sent, as a sharded engine gathers it. Two ranks of NCCL cannot share a GPU, so on
a single one they pass for different machines, and the collective's figures are those of a socket.
"""

import asyncio
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

import torch
import transformers
from workloads import QWEN3_0_6B

from rlcore.builtin.devices import Cpu, Cuda
from rlcore.runtime.collectives import LOOPBACK, loopback_settings
from rlcore.servers import transports
from rlcore.servers.inside.weight_receiver import Receiver
from rlcore.weights import in_buckets

BUCKET = 2**28
REPEATS = 7


def weights_on(device: torch.device, seed: int) -> dict[str, torch.Tensor]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**QWEN3_0_6B))
    torch.manual_seed(seed)
    return {name: torch.rand(p.shape, dtype=torch.bfloat16, device=device) for name, p in model.named_parameters()}


def peak_since_last_call(device: torch.device) -> tuple[int, int]:
    """And what is held now."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak, torch.cuda.memory_allocated()
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return tuple(1024 * int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmHWM", "VmRSS"))


def serve(connection, device: torch.device) -> None:
    os.environ["NCCL_HOSTID"] = "receiver"
    receiver, weights = Receiver(0, device), weights_on(device, 1)
    flat = torch.zeros(sum(t.nbytes for t in weights.values()), dtype=torch.uint8, device=device)
    while message := json.loads(connection.recv()):
        answer = None
        if message == "bare":
            receiver._group.broadcast(flat, 0).wait()
        elif message == "memory":
            answer = peak_since_last_call(device)
        elif message == "sums":
            answer = [tensor.float().sum().item() for tensor in weights.values()]
            torch._foreach_zero_(list(weights.values()))
        else:
            for name, tensor in receiver.receive(message):
                weights[name].copy_(tensor)
            tensor = None
        torch.get_device_module(device).synchronize()
        connection.send(answer)


async def main(kind: str) -> None:
    os.environ.update(loopback_settings(), NCCL_HOSTID="sender")
    device = {"cpu": Cpu, "cuda": Cuda}[kind]()
    own, (connection, theirs) = device.activate(), multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, own), daemon=True)
    server.start()
    theirs.close()

    async def ask(message):
        connection.send(json.dumps(message))
        return await asyncio.to_thread(connection.recv)

    weights = weights_on(own, 0)
    total, largest = sum(t.nbytes for t in weights.values()), max(t.nbytes for t in weights.values())
    flat, broadcaster = (
        torch.ones(total, dtype=torch.uint8, device=own),
        transports.Broadcaster(LOOPBACK, 2, device, 120),
    )
    await asyncio.gather(
        ask({"join": broadcaster.invitation | {"first_rank": 1}}), asyncio.to_thread(broadcaster.connect)
    )

    async def bare() -> None:
        await asyncio.gather(ask("bare"), asyncio.to_thread(lambda: broadcaster.group.broadcast(flat, 0).wait()))

    async def sync(sender, last) -> None:
        buckets = in_buckets(((name, tensor.clone()) for name, tensor in weights.items()), BUCKET // 8)
        with closing(sender(transports.flatten(buckets), BUCKET, device, last)) as messages:
            await transports.pump(lambda: asyncio.to_thread(lambda: [next(messages)]), lambda each: ask(each[0]))

    print(f"{total / 1e9:.2f} GB on {kind}. Bound on extra memory: {2 * max(BUCKET, largest) / 2**20:.0f} MiB")
    print("| Transport | Seconds | Sender's extra MiB | Receiver's extra MiB |\n| --- | --- | --- | --- |")
    for name, run in {
        "ipc": lambda: sync(transports.through_memory, True),
        "collective": lambda: sync(transports.by_broadcast, broadcaster.group),
        "a bare broadcast": bare,
    }.items():
        seconds, extra = [], []
        for _ in range(REPEATS):
            before, began = (peak_since_last_call(own), await ask("memory")), time.perf_counter()
            await run()
            device.synchronize()
            seconds.append(time.perf_counter() - began)
            after = (peak_since_last_call(own), await ask("memory"))
            extra.append([(peak - held) / 2**20 for (peak, _), (_, held) in zip(after, before, strict=True)])
        if run is not bare:
            expected = torch.tensor([tensor.float().sum().item() for tensor in weights.values()])
            torch.testing.assert_close(torch.tensor(await ask("sums")), expected)
        sender, receiver = map(max, zip(*extra, strict=True))
        print(f"| {name} | {statistics.median(seconds):.3f} | {sender:.0f} | {receiver:.0f} |")
    connection.send("null")
    broadcaster.close()
    server.join()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "cpu"))
