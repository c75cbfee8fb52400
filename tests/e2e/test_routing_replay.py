from dataclasses import dataclass

import numpy as np
import pytest

import rlcore
from rlcore import Generation, Trajectory, testing
from rlcore.batches import rows_of
from rlcore.testing.base import ragged_groups, trajectories_of
from rlcore_fsdp.engine import FsdpEngine


@dataclass
class Watching(FsdpEngine):
    routes = []

    def forward_backward(self, micro_batches, objective):
        totals = super().forward_backward(micro_batches, objective)
        (batch,) = micro_batches
        self.routes.append(
            (
                self._scorer.chosen_experts(batch),
                self.forward_with_experts([batch.exclude(("tokens", "experts"))])[0][1],
            )
        )
        return totals


def test_later_updates_keep_the_experts_of_the_first_pass(settings, tmp_path):
    settings |= {"model.path": testing.tiny_model(tmp_path / "moe", "qwen3_moe"), "engine": Watching, "optim.lr": 1e-2}
    metrics = rlcore.run("grpo", settings | {"algorithm.routing_replay": "trainer", "algorithm.epochs": 2}).metrics
    (first, own_at_first), (second, own_by_then) = Watching.routes[:2]
    assert first.equal(own_at_first) and first.equal(second)
    assert not second.equal(own_by_then)
    assert max(line["logprob_gap/mean"] for line in metrics) < 1e-4  # the rollout shares the model, and routes freely


@pytest.mark.parametrize(("source", "message"), [("rollout", "native gives no experts"), ("trainer", "cannot follow")])
def test_replay_that_cannot_work_is_refused(settings, source, message):
    with pytest.raises(rlcore.UsageError, match=message):
        rlcore.run("grpo", settings | {"algorithm.routing_replay": source})


def test_tokens_keep_the_experts_that_they_were_sampled_with():
    trajectory = Trajectory([5, 6])
    trajectory.add_generation(Generation([7, 8], [0, 0], [0, 0], "abort", experts=np.full((3, 1, 1), 1, np.int16)))
    trajectory.add_generation(Generation([9], [0], [1], "stop", experts=np.full((4, 1, 1), 2, np.int16)))
    assert trajectory.experts.ravel().tolist() == [1, 1, 1, 2]


def test_prompt_has_the_same_experts_throughout_its_group():
    groups = ragged_groups(prompts=[3], responses=[2, 3])
    for number, trajectory in enumerate(trajectories_of(groups)):
        trajectory.experts = np.full((len(trajectory) - 1, 1, 1), number, np.int16)
    routes = [row.experts.ravel().tolist() for row in rows_of(groups, with_experts=True)]
    assert routes == [[0, 0, 0, 0, -1], [0, 0, 0, 1, 1, -1]]
