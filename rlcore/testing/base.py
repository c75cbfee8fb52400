"""What the suites have in common."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlcore.batches import Row, collate
from rlcore.builtin.devices import Cpu
from rlcore.episodes import Episode, Group, Prompt, Score, Trajectory
from rlcore.testing.models import ARCHITECTURES, tiny_model


class Suite:
    component: ClassVar[Any]  # the object under test, with its options set

    def fresh(self) -> Any:
        return copy.deepcopy(self.component)


class ModelSuite(Suite):
    """A test that takes `each_model` runs on every architecture, and one that takes `model` on the first."""

    architectures: ClassVar[dict[str, dict[str, Any]]] = {name: {} for name in ARCHITECTURES}  # with settings
    device: ClassVar[Any] = Cpu()
    dtype: ClassVar[torch.dtype] = torch.float32

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "architecture" in metafunc.fixturenames:
            metafunc.parametrize("architecture", list(self.architectures))

    @pytest.fixture
    def each_model(self, tmp_path: Path, architecture: str) -> Path:
        return self.write_model(tmp_path / "model", architecture)

    @pytest.fixture
    def model(self, tmp_path: Path) -> Path:
        return self.write_model(tmp_path / "model", next(iter(self.architectures)))

    def write_model(self, folder: Path, architecture: str, seed: int = 0) -> Path:
        return tiny_model(folder, architecture, seed, **self.architectures[architecture])

    def assert_logprobs_agree(self, found: Any, expected: torch.Tensor) -> None:
        gap = (torch.as_tensor(found) - expected).abs()
        assert gap.max() < 1e-4 if self.dtype == torch.float32 else gap.mean() < 0.03


def ragged_groups(
    prompts: Sequence[int] = (150, 1, 37), responses: Sequence[int] = (1, 3, 9, 27), temperature: float = 1.0
) -> list[Group]:
    """Scored groups of random tokens. Responses start alike, and long ones have untrained tokens in the middle."""
    draw, groups = np.random.default_rng(0), []
    for length in prompts:
        prompt, opening = Prompt(draw.integers(2, 258, length, np.int32), answer="7"), draw.integers(2, 258, 2)
        episodes = []
        for size in responses:
            trajectory, ids = Trajectory(prompt.token_ids), np.append(opening, draw.integers(1, 258, size))[:size]
            trajectory.add_tokens(ids[:8], trained=True)
            trajectory.add_tokens(draw.integers(2, 258, 4 if size > 8 else 0))
            trajectory.add_tokens(ids[8:], trained=True)
            episodes.append(Episode([trajectory], str(size), score=Score(draw.random())))
        groups.append(Group(prompt, episodes, temperature=temperature))
    return groups


def trajectories_of(groups: Sequence[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for episode in group.episodes for trajectory in episode.trajectories]


def micro_batches(rows: Sequence[Row], selections: Sequence[Sequence[int]]) -> list[TensorDict]:
    return [collate([rows[index] for index in selection]) for selection in selections]
