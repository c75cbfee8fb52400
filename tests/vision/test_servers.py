"""One start an engine and architecture, on dummy weights, so that an encoder that is not synced shows."""

from dataclasses import replace

import numpy as np
import pytest
from engines import OPTIONS, rollout_of
from picture_checks import started
from pictures import VisionOracle, picture, requests_of

from rlcore import RunError, UsageError

pytestmark = pytest.mark.backend

SHRINKING = {"size": {"shortest_edge": 64, "longest_edge": 512}}  # below the size of most of the pictures
SMALL = {"vllm": {"skip_mm_profiling": True}, "sglang": {}}
CASES = [("vllm", "qwen2_5_vl"), ("sglang", "qwen2_5_vl"), ("vllm", "qwen3_vl"), ("sglang", "qwen3_vl")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def served(request, tiny):
    engine, architecture = request.param
    oracle = VisionOracle(tiny(architecture), **SHRINKING)
    with started(rollout_of(engine, options=OPTIONS[engine] | SMALL[engine]), oracle.ours, synced=True) as driver:
        driver.wait(driver.rollout.update_weights([oracle.weights()], 0))
        yield driver, oracle


def test_logprobs_are_those_of_transformers_with_the_runs_processor_settings(served):
    driver, oracle = served
    prompts = oracle.prompts(video=False)
    assert prompts[0].media[0].patches < 24 * 32 // 16
    requests = requests_of(prompts, 3)
    assert oracle.gaps(requests, driver.generate(requests)).max() < 1e-3


def test_update_of_the_encoder_alone_drops_its_features(served, tiny):
    driver, oracle = served
    other = VisionOracle(oracle.ours.settings.path, **SHRINKING)
    other.model.model.visual = VisionOracle(tiny(oracle.model.config.model_type, 1)).model.model.visual
    for version, each in enumerate([oracle, other, oracle]):
        driver.wait(driver.rollout.update_weights([each.weights()], version))
        requests = requests_of([each.prompt([picture(0), "Which?"])], 3, 1)
        assert each.gaps(requests, driver.generate(requests)).max() < 1e-3


def test_video(served):
    driver, oracle = served
    requests = requests_of(oracle.prompts()[-2:], 3, 1)
    if driver.rollout.package == "sglang":
        with pytest.raises(UsageError, match="video"):
            driver.generate(requests[:1])
    else:
        assert oracle.gaps(requests, driver.generate(requests)).max() < 1e-3


def test_sampled_tokens_are_kept_and_an_image_token_ends_the_episode(served):
    driver, oracle = served
    (request,) = requests_of([oracle.prompt([picture(0), "Which?"])], 2, 1)
    no_text = replace(request, token_ids=np.append(request.token_ids, [200, 250, 130]).astype(np.int32))
    stray = replace(request, token_ids=np.append(request.token_ids, oracle.model.config.image_token_id))
    kept, ended = driver.generate([no_text, stray])
    assert oracle.gaps([no_text], [kept]).max() < 1e-3
    assert (ended.token_ids, ended.finish_reason) == ([], "length")


def test_other_tokens_than_ours_are_an_error(served):
    driver, oracle = served
    unshrunk = VisionOracle(oracle.ours.settings.path).prompt([picture(0), "Which?"])
    with pytest.raises(RunError, match="other tokens"):
        driver.generate(requests_of([unshrunk], 1, 1))
