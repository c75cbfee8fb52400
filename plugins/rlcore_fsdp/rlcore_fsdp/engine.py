"""The engine for transformers models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDict

from rlcore.contracts import Bucket, EngineLayout, EngineSetup, Metrics, supports
from rlcore.objective import Objective
from rlcore.weights import in_buckets
from rlcore_fsdp.budget import token_budget
from rlcore_fsdp.loading import compute_dtypes, load_model
from rlcore_fsdp.names import stored_tensors
from rlcore_fsdp.optimizer import MasterWeights, Optimizer
from rlcore_fsdp.probe import probe
from rlcore_fsdp.scoring import Scorer
from rlcore_fsdp.transformer import Transformer

_SMALLEST_FLEX_HEAD = 16


@dataclass
class FsdpEngine:
    compile: bool = True  # each kind of layer once, where the device can
    activation_checkpointing: bool = False  # recomputes each layer in the backward pass, to save memory

    supports = frozenset({"kept_ids", "entropy"})

    def start(self, setup: EngineSetup) -> EngineLayout:
        device = setup.device
        model = load_model(setup.model, torch.float32 if setup.optim else setup.dtype).to(device.activate())
        if setup.optim:
            self._masters = MasterWeights(model, compute_dtypes(model, setup.dtype))
            self._optimizer = Optimizer(self._masters.by_name.values(), setup.optim)
        else:
            model.requires_grad_(False)
        self.transformer = transformer = Transformer(model, device, setup.dtype)
        probe(transformer)
        sizes = [min(shape.key_size, shape.value_size) for shape in transformer.attention_shapes]
        flex = supports(device, "flex_attention") and min(sizes, default=0) >= _SMALLEST_FLEX_HEAD
        compiled = self.compile and supports(device, "compile")
        self._score = Scorer(transformer, flex, compiled, self.activation_checkpointing)
        to_come = 12 * sum(p.numel() for p in model.parameters() if p.requires_grad)  # a gradient, and two moments
        budget = token_budget(
            transformer, device.memory()[0] - to_come, self.activation_checkpointing or not setup.optim
        )
        return EngineLayout(budget, shares_prefixes=transformer.packs)

    @torch.no_grad()
    def forward(self, micro_batches: Sequence[TensorDict]) -> list[TensorDict]:
        outputs = [self._score(batch) for batch in micro_batches]
        return [output.apply(torch.Tensor.cpu) for output in outputs]

    def forward_backward(self, micro_batches: Sequence[TensorDict], objective: Objective) -> list[Metrics]:
        reports = []
        for batch in micro_batches:
            loss, totals = objective(batch, self._score(batch))
            loss.backward()
            reports.append(totals)
        return [{name: total.item() for name, total in totals.items()} for totals in reports]

    def step(self, lr: float) -> float:
        norm = self._optimizer.step(lr)
        self._masters.copy_to_model()
        return norm

    def weights(self, bucket_bytes: int) -> Iterator[Bucket]:
        yield from in_buckets(
            self.transformer.names.views(stored_tensors(self.transformer.model).items()), bucket_bytes
        )

    def gradients(self, bucket_bytes: int) -> Iterator[Bucket]:
        masters = self._masters.by_name.items()
        gradients = ((name, torch.zeros_like(m) if m.grad is None else m.grad) for name, m in masters)
        yield from in_buckets(self.transformer.names.views(gradients), bucket_bytes)

    def close(self) -> None:
        for name in ("transformer", "_score", "_masters", "_optimizer"):
            vars(self).pop(name, None)
