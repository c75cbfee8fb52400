"""Qwen3.5 as it is released, with a vision tower. A server caches its recurrent state beside keys and values."""

from dataclasses import replace

import numpy as np
import pytest
from engines import OPTIONS, rollout_of

from rlcore import Sampling, testing
from rlcore.testing.oracle import Oracle
from rlcore.testing.rollouts import requests_for
from rlcore.testing.vision import tiny_vision_model

pytestmark = pytest.mark.backend


def test_logprobs_are_those_of_transformers_before_and_after_a_sync(engine, tmp_path):
    folders = [tiny_vision_model(tmp_path / str(seed), "qwen3_5_moe", seed) for seed in (0, 1)]
    suite, requests = testing.RolloutSuite(), requests_for(Sampling(6), [150, 5], 2)
    options = OPTIONS[engine] | ({"skip_mm_profiling": True} if engine == "vllm" else {})
    suite.component = rollout_of(engine, options=options, bucket_mib=1)
    with suite.started(folders[0], synced=True) as driver:
        for version, folder in enumerate(folders):
            driver.wait(driver.rollout.update_weights([Oracle(folder).weights()], version))
            outputs = driver.generate(requests)
            # SGLang keeps a state only where a sequence has ended, so this one goes on from there.
            longer = replace(requests[0], token_ids=np.array([*requests[0].token_ids, *outputs[0].token_ids, 9]))
            suite.assert_sampled_from(folder, [*requests, longer], outputs + driver.generate([longer]))
        assert driver.wait(driver.rollout.counters())["cached_tokens"] > 0
