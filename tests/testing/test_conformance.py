"""The core's own components pass the suites that a plugin's would."""

from rlcore import testing
from rlcore.builtin.advantages import Grpo
from rlcore.builtin.agents import SingleTurn
from rlcore.builtin.devices import Cpu
from rlcore.builtin.loggers import Console, File
from rlcore.builtin.losses import Clipped, CrossEntropy
from rlcore.builtin.samplers import Curriculum, Sequential, Shuffled
from rlcore.checkpoints.dcp_format import DcpFormat
from rlcore.checkpoints.hf_format import HuggingFaceFormat
from rlcore.launchers.inline import Inline
from rlcore.rewards.manager import FunctionRewards
from rlcore.trainer.sources.rollout import RolloutSource
from rlcore.trainer.sources.supervised import SupervisedSource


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


class TestSupervisedSource(testing.SourceSuite):
    component = SupervisedSource()
    settings = {"advantage": "constant", "loss": "cross_entropy"}


class TestCurriculum(testing.SamplerSuite):
    component = Curriculum()


class TestDcp(testing.CheckpointFormatSuite):
    component = DcpFormat()


class TestHuggingFace(testing.CheckpointFormatSuite):
    component = HuggingFaceFormat()
    settings = {"checkpoint.save_contents": ["model", "extra"]}
