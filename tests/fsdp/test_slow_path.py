"""Architectures that cannot be packed pass the same suites."""

from rlcore import testing
from rlcore_fsdp.engine import FsdpEngine
from rlcore_fsdp.native.rollout import NativeRollout

GQA = {"intermediate_size": 96, "num_key_value_heads": 2}
UNPACKABLE = {
    "lfm2": {**GQA, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "gemma2": {**GQA, "head_dim": 16, "attn_logit_softcapping": 1.0, "sliding_window": 24},
    "bloom": {},
}


class TestEngine(testing.EngineSuite):
    component = FsdpEngine()
    architectures = UNPACKABLE

    def test_says_so(self, each_model, caplog):
        with self.started(each_model):
            assert "takes a slower path" in caplog.text


class TestRollout(testing.RolloutSuite):
    component = NativeRollout()
    architectures = UNPACKABLE
