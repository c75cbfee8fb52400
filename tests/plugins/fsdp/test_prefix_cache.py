"""Random episodes, with aborts, cancellations, eviction and weight updates, against plain transformers."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import FAMILIES
from picture_checks import started
from pictures import VisionOracle, picture, requests_of

from rlcore import Request, Sampling, testing
from rlcore.builtin.devices import Cuda
from rlcore.testing.base import ModelSuite
from rlcore.testing.oracle import Oracle
from rlcore.testing.rollouts import _trajectories
from rlcore.testing.vision import tiny_vision_model
from rlcore_fsdp.native.rollout import NativeRollout
from rlcore_fsdp.native.sequence import Sequence

STOPS = tuple(range(2, 30))


def assert_pages_are_accounted_for(scheduler):
    users = Counter()
    for group in scheduler._groups.values():
        users.update([group.prompt, *group.own.values()])
    for prefix in scheduler.prefixes._by_use.values():
        assert prefix.pins == 0
        users.update(filter(None, [prefix.prompt, prefix.sample]))
    assert all(span.users == count for span, count in users.items())
    for pool in scheduler.cache.pools:
        held = Counter(page for span in users for page in span.pages[pool])
        assert sorted([*held, *pool.free]) == list(range(1, pool.size + 1))  # No page is lost, or is both.
        assert all(pool.references[page] == count for page, count in held.items())


class Play:
    """Drives a scheduler directly, so that a seed decides all that happens."""

    def __init__(self, scheduler, seed):
        self.scheduler = scheduler
        self.draw = random.Random(seed)
        self.contexts = [self.tokens(self.draw.choice([1, 70, 140])) for _ in range(2)]  # such as system prompts
        self.answered = []

    def tokens(self, count):
        return [self.draw.randrange(2, 258) for _ in range(count)]

    def request(self):
        draw = self.draw
        context = draw.choice(self.contexts[-4:] if draw.random() < 0.7 else self.contexts)
        context = context[: draw.randrange(1, len(context) + 1)] if draw.random() < 0.2 else context
        ids = (context + self.tokens(draw.choice([0, 0, 1, 30, 64])))[:330]
        sampling = Sampling(draw.choice([1, 5, 20]), stop_token_ids=STOPS)
        return Request(np.array(ids, np.int32), sampling, draw.getrandbits(60))

    def take(self, sequences):
        self.answered += [each for each in sequences if each.output.token_ids]
        self.contexts += [[*each.request.token_ids.tolist(), *each.output.token_ids] for each in sequences]
        assert_pages_are_accounted_for(self.scheduler)

    @torch.no_grad()
    def run(self, steps):
        for _ in range(steps):
            chance = self.draw.random()
            if chance < 0.35:
                requests = [self.request() for _ in range(self.draw.randint(1, 3))]
                self.scheduler.add([Sequence(each, None, 0) for each in requests * self.draw.randint(1, 2)])
            elif chance < 0.38:
                self.take(self.scheduler.abort())
            elif chance < 0.42 and self.scheduler._running:
                self.draw.choice(list(self.scheduler._running)).done = True  # as when its caller is cancelled
            self.take(self.scheduler.step())
        self.take(self.scheduler.abort())


class TestPrefixCache(ModelSuite):
    component = NativeRollout(max_sequences=6)
    architectures = {"qwen3": {}, "gemma3_text": {"sliding_window": 100}, "qwen3_5_text": FAMILIES["qwen3_5_text"]}
    started = testing.RolloutSuite.started

    @pytest.mark.parametrize(("seed", "pages", "runs_ahead"), [(0, 12, True), (1, 200, False)])
    def test_random_episodes(self, each_model, architecture, tmp_path, seed, pages, runs_ahead):
        other = self.write_model(tmp_path / "other", architecture, seed=1)
        with self.started(each_model) as driver:
            scheduler = driver.rollout._scheduler
            scheduler.page_budget = pages
            scheduler._runs_ahead |= runs_ahead
            play = Play(scheduler, seed)
            for version, folder in enumerate([each_model, other]):
                oracle = Oracle(folder)
                driver.wait(driver.rollout.update_weights([oracle.weights()], version))
                play.answered.clear()
                play.run(45)
                trajectories = _trajectories(*zip(*((s.request, s.output) for s in play.answered), strict=True))
                with torch.no_grad():
                    expected, _ = oracle.score(trajectories)
                self.assert_logprobs_agree(np.concatenate([t.logprobs for t in trajectories]), expected)
            assert scheduler.cached_tokens > 300
            scheduler.drop_prefixes()
            assert all(len(pool.free) == pool.size for pool in scheduler.cache.pools)
            assert not scheduler.prefixes._root.children

    def test_system_prompt_is_shared_within_a_batch(self, each_model, architecture):
        system = np.arange(2, 202, dtype=np.int32)
        requests = [Request(np.append(system, [index, 5, 6]).astype(np.int32), Sampling(3), 0) for index in range(5)]
        with self.started(each_model) as driver:
            cached = driver.generate(requests)
            count = driver.wait(driver.rollout.counters())["cached_tokens"]
        # A state or a window has to be saved where the requests part, which the second one does.
        assert count == (4 if architecture == "qwen3" else 3) * 192
        self.component = replace(self.component, prefix_cache=False)
        with self.started(each_model) as driver:
            plain = driver.generate(requests)
            assert driver.wait(driver.rollout.counters())["cached_tokens"] == 0
        np.testing.assert_allclose([each.logprobs for each in cached], [each.logprobs for each in plain], atol=1e-4)

    def test_least_recently_used_prefix_goes_first(self, tmp_path):
        first, second, third = (Request(np.full(130, token, np.int32), Sampling(1), 0) for token in (2, 3, 4))
        self.component = replace(self.component, max_cache_tokens=9 * 64)  # Each takes 3 pages and 1.
        with self.started(self.write_model(tmp_path, "qwen3")) as driver:
            cache = driver.rollout._scheduler.cache
            cache.grow([{cache.pools[0]: 9}], 9)
            found = []
            for request in (first, second, first, third, first, second):
                before = driver.rollout._scheduler.cached_tokens
                driver.generate([request])
                found.append(driver.rollout._scheduler.cached_tokens - before)
        assert found == [0, 0, 129, 0, 129, 0]


@pytest.mark.gpu
class TestPrefixCacheOnGpu(TestPrefixCache):
    component, device = NativeRollout(max_sequences=6, compile=False), Cuda()


class PlayWithImages(Play):
    def __init__(self, scheduler, requests):
        super().__init__(scheduler, 0)
        self.requests = requests

    def request(self):
        earlier = self.draw.choice(self.answered) if self.answered and self.draw.random() < 0.6 else None
        if not earlier:
            return self.draw.choice(self.requests)
        ids = [*earlier.request.token_ids, *earlier.output.token_ids, *self.tokens(3)]
        return replace(earlier.request, token_ids=np.array(ids, np.int32))


@pytest.mark.parametrize("architecture", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_episodes_with_images(tmp_path, architecture):
    oracle = VisionOracle(tiny_vision_model(tmp_path / "model", architecture))
    # These share a first image and more than a page of text, and differ only in the pixels of their second image.
    alike = [oracle.prompt([picture(0), "A long question. " * 5, picture(seed)]) for seed in (1, 2, 3)]
    requests = requests_of([*alike, *oracle.prompts()], samples=1)
    with started(NativeRollout(max_cache_tokens=16 * 64), oracle.ours) as driver:
        driver.rollout._scheduler._prompts.has_hit = True  # The pools then grow before anything is evicted.
        encoder = driver.rollout._transformer.encoder
        encoded, features = [], encoder.features
        encoder.features = lambda items: encoded.append(len(items)) or features(items)
        outputs = [driver.generate([request])[0] for request in requests[:3]]
        assert encoded == ([2, 1, 1] if architecture == "qwen3_vl" else [2, 1, 1, 1])  # Others save a state first.
        assert oracle.gaps(requests[:3], outputs).max() < 1e-4

        play = PlayWithImages(driver.rollout._scheduler, requests)
        play.run(30)
    assert play.scheduler.cached_tokens > 500
    assert oracle.gaps(*zip(*((each.request, each.output) for each in play.answered), strict=True)).max() < 1e-4
