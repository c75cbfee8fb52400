"""The core's own components pass the suites that a plugin's would."""

from rlcore import testing
from rlcore.builtin.advantages import Grpo
from rlcore.builtin.agents import SingleTurn
from rlcore.builtin.devices import Cpu
from rlcore.builtin.inline import Inline
from rlcore.builtin.loggers import Console, File
from rlcore.builtin.losses import Clipped, CrossEntropy
from rlcore.builtin.rollout_source import RolloutSource
from rlcore.builtin.samplers import Sequential, Shuffled
from rlcore.rewards.manager import FunctionRewards


class TestClipped(testing.LossSuite):
    component = Clipped()


class TestCrossEntropy(testing.LossSuite):
    component = CrossEntropy()


class TestGrpo(testing.AdvantageSuite):
    component = Grpo()


class TestSingleTurn(testing.AgentSuite):
    component = SingleTurn()


class TestFunctionRewards(testing.RewardManagerSuite):
    component = FunctionRewards("exact")


class TestShuffled(testing.SamplerSuite):
    component = Shuffled()


class TestSequential(testing.SamplerSuite):
    component = Sequential()


class TestCpu(testing.DeviceSuite):
    component = Cpu()


class TestInline(testing.LauncherSuite):
    component = Inline()


class TestConsole(testing.LoggerSuite):
    component = Console()


class TestFile(testing.LoggerSuite):
    component = File()


class TestRolloutSource(testing.SourceSuite):
    component = RolloutSource()
