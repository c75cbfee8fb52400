"""The conformance suite of optimisers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch
from torch import Tensor

from rlcore.config import OptimConfig
from rlcore.contracts import Shard, Weight
from rlcore.testing.base import ContractSuite

_WEIGHTS = (
    Weight("model.embed_tokens.weight", (7, 64)),
    Weight("model.layers.0.mlp.up_proj.weight", (96, 256)),
    Weight("model.layers.0.mlp.odd.weight", (5, 3)),
    Weight("model.layers.0.mlp.experts.down_proj", (3, 16, 64)),
    Weight("model.layers.0.input_layernorm.weight", (64,)),
)
_SETTINGS = OptimConfig(weight_decay=0.1)


class OptimizerSuite(ContractSuite):
    """Tests an optimiser on a quadratic, with weights of every kind."""

    kind = "optim"
    lr = 0.02

    def test_state_is_scalars_and_tensors_with_the_weights_rows(self) -> None:
        """Any other state could not be sharded."""
        for weight in _WEIGHTS:
            assert all(shape[:1] in ((), weight.shape[:1]) for shape, _ in self.fresh().state_of(weight).values())

    def test_every_weight_moves_toward_the_minimum(self) -> None:
        """The loss is the squared distance from a random target."""
        for weight in _WEIGHTS:
            distance = (self.trained(weight, ranks=1) - _target(weight)).norm()
            assert distance < 0.98 * _target(weight).norm(), f"{weight.name} has not come closer to its minimum"

    def test_result_is_the_same_for_any_sharding_and_needs_only_the_state(self) -> None:
        """Some of the ranks hold no rows. Each step has a fresh copy of the optimiser, as after resuming."""
        for weight in _WEIGHTS:
            expected = self.trained(weight, ranks=1)
            torch.testing.assert_close(self.trained(weight, ranks=4, resumes=True), expected, atol=1e-5, rtol=1e-5)

    def trained(self, weight: Weight, ranks: int, resumes: bool = False) -> Tensor:
        """Return the weight after ten steps from zero, with its rows divided between threads."""
        master = torch.zeros(weight.shape)
        size = -(-len(master) // ranks)
        gathered = torch.zeros(weight.shape)
        barrier = Barrier(ranks, timeout=60)

        def train(rows: slice) -> None:
            def on_whole(function: Callable[[Tensor], Tensor], own: Tensor) -> Tensor:
                gathered[rows] = own
                barrier.wait()
                whole = gathered.clone()
                barrier.wait()
                return function(whole)[rows]

            optimizer = self.fresh()
            state = {key: _zeros(shape, dtype, rows) for key, (shape, dtype) in optimizer.state_of(weight).items()}
            for _ in range(10):
                optimizer = self.fresh() if resumes else optimizer
                gradient = master[rows] - _target(weight)[rows]
                optimizer.update([Shard(weight, master[rows], gradient, state, on_whole)], _SETTINGS, self.lr)

        with ThreadPoolExecutor(ranks) as pool:
            list(pool.map(train, [slice(rank * size, (rank + 1) * size) for rank in range(ranks)]))
        return master


def _target(weight: Weight) -> Tensor:
    return torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


def _zeros(shape: Sequence[int], dtype: torch.dtype, rows: slice) -> Tensor:
    zeros = torch.zeros(tuple(shape), dtype=dtype)
    return zeros[rows].clone() if shape else zeros
