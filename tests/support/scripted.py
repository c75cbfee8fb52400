"""A rollout whose replies are given, for whole runs."""

from dataclasses import dataclass

import rlcore
from rlcore_fsdp.native.rollout import NativeRollout


def says(*replies):
    """A rollout that gives these replies in turn."""

    @dataclass
    class Scripted(NativeRollout):
        async def start(self, setup):
            self._tokenizer, self._count = setup.model.tokenizer, 0
            await super().start(setup)

        async def generate(self, request):
            self._count += 1
            text = replies[(self._count - 1) % len(replies)]
            ids = [*self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.eos_token_id]
            return rlcore.Generation(ids, [-5.0] * len(ids), [0] * len(ids), "stop")

    return {"rollout": Scripted, "algorithm.max_logprob_gap": 99, "rollout.max_new_tokens": 200}
