from minimal_backend.engine import MinimalEngine
from minimal_backend.rollout import MinimalRollout

from rlcore import testing


class TestEngine(testing.EngineSuite):
    component = MinimalEngine()
    architectures = {"llama": {}, "qwen3": {}}  # noqa: RUF012


class TestRollout(testing.RolloutSuite):
    component = MinimalRollout()
    architectures = {"llama": {}}  # noqa: RUF012
