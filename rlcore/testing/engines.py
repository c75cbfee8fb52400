"""The engine contract."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import Tensor
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, AutoConfig, AutoModelForTokenClassification

from rlcore.batches import Row, collate, rows_of, set_column
from rlcore.config import ModelConfig, OptimConfig
from rlcore.contracts import Bucket, Engine, EngineCapability, EngineSetup, supports
from rlcore.episodes import Group
from rlcore.objective import Objective, Tokens, set_weights
from rlcore.testing.base import ModelSuite, micro_batches, ragged_groups, trajectories_of
from rlcore.testing.oracle import Oracle, assert_tensors_agree

_OPTIM = OptimConfig(lr=1e-2, eps=1e-3, weight_decay=0.1, clip_grad=0.05)


@dataclass
class _Loss:
    needs: tuple[str, ...] = ()

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens.advantages * tokens.logprobs - (0 if tokens.entropy is None else 0.3 * tokens.entropy)


class EngineSuite(ModelSuite):
    @contextmanager
    def started(self, folder: Path, optim: OptimConfig | None = _OPTIM, **setup: Any) -> Iterator[Any]:
        with closing(self.fresh()) as engine:
            engine.start(EngineSetup(ModelConfig(str(folder)), self.device, self.dtype, optim, **setup))
            yield engine

    def test_gradient_is_that_of_a_padded_forward_pass(self, each_model: Path) -> None:
        self._compare(each_model, ragged_groups(temperature=0.6), [list(range(12))])

    @pytest.mark.parametrize("size", [1, 2])
    def test_gradient_is_the_same_in_any_micro_batches(self, model: Path, size: int) -> None:
        self._compare(model, ragged_groups(), [[], *np.arange(12).reshape(-1, size).tolist()])

    def test_gradient_over_kept_ids(self, model: Path) -> None:
        if not supports(self.component, EngineCapability.KEPT_IDS):
            pytest.skip("kept_ids is not declared")
        groups, draw = ragged_groups(temperature=0.8), np.random.default_rng(1)
        for t in trajectories_of(groups):
            t.kept_ids = [np.union1d(draw.integers(0, 258, i % 7), i).astype(np.int32) for i in t.token_ids[t.trained]]
        self._compare(model, groups, [[0, 5, 6], [1, 2, 3, 4, 7, 8, 9, 10, 11]])

    def test_frozen_model_scores_tokens_in_order(self, model: Path) -> None:
        groups = ragged_groups()
        with self.started(model, None) as engine:
            outputs = TensorDict.cat(engine.forward(micro_batches(_rows(groups), [[0, 1], [], list(range(2, 12))])))
        for name, expected in zip(("logprobs", "entropy"), Oracle(model).score(trajectories_of(groups)), strict=True):
            self.assert_logprobs_agree(outputs[name], expected)

    def test_value_head_starts_at_zero_or_as_stored_and_has_its_gradient(self, model: Path, tmp_path: Path) -> None:
        has_oracle = type(AutoConfig.from_pretrained(model)) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
        if not (supports(self.component, EngineCapability.VALUES) and has_oracle):
            pytest.skip("values is not declared, or transformers has no such head for the model")
        groups, stored = ragged_groups(), tmp_path / "critic"
        with self.started(model, value_head=True) as engine:
            (output,) = engine.forward([_batch(groups)])
        assert output["values"].tolist() == [0] * len(_batch(groups)["trained"])

        def objective(batch: TensorDict, outputs: TensorDict) -> tuple[Tensor, dict[str, Tensor]]:
            return (outputs["values"] - batch["trained", "advantages"].to(outputs["values"])).square().sum(), {}

        critic = AutoModelForTokenClassification.from_pretrained(model, num_labels=1)
        # Fixed, and with a bias whose gradient is no small difference of large sums.
        critic.score.weight.data[0], critic.score.bias.data[0] = 0.05 * torch.arange(critic.score.in_features).sin(), 1
        critic.save_pretrained(stored)
        oracle = Oracle(stored, value_head=True)
        objective(_batch(groups), {"values": oracle.values(trajectories_of(groups))})[0].backward()
        with self.started(stored, value_head=True) as engine:
            engine.forward_backward(micro_batches(_rows(groups), [[0, 1], [], list(range(2, 12))]), objective)
            assert_tensors_agree(_joined(engine.gradients(2**20)), oracle.gradients(), self._tolerance)
            assert_tensors_agree(_joined(engine.weights(2**20)), oracle.weights(), 2**-8)

    def test_replayed_experts_take_the_place_of_the_routers_choice(self, each_model: Path) -> None:
        groups, oracle, draw = ragged_groups(), Oracle(each_model), np.random.default_rng(0)
        if not (supports(self.component, EngineCapability.ROUTING_REPLAY) and oracle.routers):
            pytest.skip("routing_replay is not declared, or the model is dense")
        rows, count = _rows(groups), next(iter(oracle.routers.values())).num_experts
        own = torch.cat([oracle.experts(row.ids) for row in rows])
        for row in rows:  # so that even a shared prompt has other experts in each row
            row.experts = draw.random((len(row.ids), own.shape[1], count)).argsort()[..., : own.shape[2]].astype("i2")
            row.experts[::7] = -1
        with oracle.routed([row.experts for row in rows]):
            self._oracle_loss(oracle, groups).backward()
        with self.started(each_model, routing_replay=True) as engine:
            ((_, chosen),) = engine.forward_with_experts([_batch(groups)])
            engine.forward_backward(micro_batches(rows, [[0, 1], [], list(range(2, 12))]), self._objective())
            assert_tensors_agree(_joined(engine.gradients(2**20)), oracle.gradients(), self._tolerance)
        needed = torch.cat([torch.arange(len(row.ids)) < len(row.ids) - 1 for row in rows])
        agreeing = (chosen.sort().values[needed] == own[needed]).all(2).float().mean()
        assert agreeing == 1 if self.dtype == torch.float32 else agreeing > 0.9

    def test_weights_are_those_of_the_files_in_bounded_buckets(self, each_model: Path) -> None:
        with self.started(each_model) as engine:
            assert all(len(b) == 1 or sum(t.nbytes for t in b.values()) <= 20000 for b in engine.weights(20000))
            found = _joined(engine.weights(20000))
        assert_tensors_agree(found, Oracle(each_model).weights(), 0 if self.dtype == torch.float32 else 2**-8)

    def test_steps_are_those_of_adamw_with_clipping(self, model: Path) -> None:
        groups, oracle = ragged_groups(), Oracle(model)
        before, parameters = oracle.weights(), list(oracle.model.parameters())
        decays = [{"params": [p], "weight_decay": _OPTIM.weight_decay * (p.ndim > 1)} for p in parameters]
        adam = torch.optim.AdamW(decays, 0.02, _OPTIM.betas, _OPTIM.eps)
        with self.started(model) as engine:
            for _ in range(2):
                engine.forward_backward([_batch(groups)], self._objective())
                adam.zero_grad()
                self._oracle_loss(oracle, groups).backward()
                norm = torch.nn.utils.clip_grad_norm_(parameters, _OPTIM.clip_grad).item()
                adam.step()
                assert engine.step(0.02) == pytest.approx(norm, self._tolerance)
            found = _joined(engine.weights(2**20))
        if self.dtype == torch.float32:  # where the change itself is large beside the rounding
            changes = [{name: after[name] - before[name] for name in before} for after in (found, oracle.weights())]
            assert_tensors_agree(changes[0], changes[1], 1e-3)
        assert_tensors_agree(found, oracle.weights(), 0.01)

    def test_gradient_that_is_not_finite_changes_nothing(self, model: Path) -> None:
        batch = _batch(ragged_groups())
        batch["trained", "advantages"][3] = math.nan
        with self.started(model) as engine:
            before = _joined(engine.weights(2**20))
            engine.forward_backward([batch], self._objective())
            assert not math.isfinite(engine.step(0.01))
            assert_tensors_agree(_joined(engine.weights(2**20)), before, 0)
            engine.forward_backward([_batch(ragged_groups())], self._objective())
            assert math.isfinite(engine.step(0.01))

    def test_state_is_all_that_decides_the_next_step(self, model: Path) -> None:
        def train(engine: Engine) -> dict[str, Tensor]:
            engine.forward_backward([_batch(ragged_groups())], self._objective())
            engine.step(0.01)
            return _joined(engine.weights(2**20))

        with self.started(model) as first, self.started(model) as second:
            train(first)
            for content in ("model", "optimizer"):
                for name, tensor in getattr(second.state(), content).items():
                    tensor.detach().copy_(getattr(first.state(), content)[name].detach())
            second.state_changed()
            assert_tensors_agree(train(second), train(first), 0)

    @property
    def _tolerance(self) -> float:
        return 1e-5 if self.dtype == torch.float32 else 0.25

    def _objective(self) -> Objective:
        return Objective(_Loss(("entropy",) if supports(self.component, EngineCapability.ENTROPY) else ()))

    def _oracle_loss(self, oracle: Oracle, groups: list[Group]) -> Tensor:
        logprobs, entropy = oracle.score(trajectories_of(groups), groups[0].temperature)
        bonus = 0.3 * entropy if supports(self.component, EngineCapability.ENTROPY) else 0
        return (-_batch(groups)["trained", "advantages"] * logprobs - bonus).mean()

    def _compare(self, folder: Path, groups: list[Group], selections: list[list[int]]) -> None:
        oracle = Oracle(folder)
        loss = self._oracle_loss(oracle, groups)
        loss.backward()
        with self.started(folder) as engine:
            totals = engine.forward_backward(micro_batches(_rows(groups), selections), self._objective())
            assert_tensors_agree(_joined(engine.gradients(2**20)), oracle.gradients(), self._tolerance)
        assert sum(part.get("loss", 0) for part in totals) == pytest.approx(loss.item(), self._tolerance)


def _rows(groups: list[Group]) -> list[Row]:
    rows = rows_of(groups)
    set_column(rows, "advantages", torch.arange(sum(row.count for row in rows)).sin())
    set_weights(rows, "token-mean")
    return rows


def _batch(groups: list[Group]) -> TensorDict:
    return collate(_rows(groups))


def _joined(buckets: Iterable[Bucket]) -> dict[str, Tensor]:
    pairs = [(name, tensor.to("cpu", copy=True)) for bucket in buckets for name, tensor in bucket.items()]
    assert len(pairs) == len(dict(pairs)), "a name comes twice"
    return dict(pairs)
