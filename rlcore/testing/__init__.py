"""There is a conformance suite for each contract. Subclass one under a name that pytest collects:

class TestScaled(rlcore.testing.LossSuite):
    component = Scaled(scale=2)

Each capability that the component declares turns on at least one more test.
"""

import pkgutil

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)))

from rlcore.model.tiny import ARCHITECTURES, tiny_model
from rlcore.testing.agents import AgentSuite
from rlcore.testing.algorithms import AdvantageSuite, LossSuite, SamplerSuite
from rlcore.testing.devices import DeviceSuite
from rlcore.testing.engines import EngineSuite
from rlcore.testing.loggers import LoggerSuite
from rlcore.testing.optimizers import OptimizerSuite
from rlcore.testing.rewards import RewardManagerSuite
from rlcore.testing.rollouts import RolloutSuite
from rlcore.testing.runtime import CheckpointFormatSuite, LauncherSuite
from rlcore.testing.sources import SourceSuite
from rlcore.testing.tools import ToolSuite

__all__ = [
    "ARCHITECTURES",
    "AdvantageSuite",
    "AgentSuite",
    "CheckpointFormatSuite",
    "DeviceSuite",
    "EngineSuite",
    "LauncherSuite",
    "LoggerSuite",
    "LossSuite",
    "OptimizerSuite",
    "RewardManagerSuite",
    "RolloutSuite",
    "SamplerSuite",
    "SourceSuite",
    "ToolSuite",
    "tiny_model",
]
