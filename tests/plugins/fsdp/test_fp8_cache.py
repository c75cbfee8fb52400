"""rollout.kv_cache_dtype=fp8, in plain torch and in the Triton kernels. Without a GPU, Triton interprets them."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scenarios
import torch
from families import FAMILIES
from fp8_oracle import gaps, rounded

import rlcore
from rlcore import Request, Sampling, UsageError, testing
from rlcore.builtin.devices import Cpu, Cuda
from rlcore.cli.checking.rollout_memory import _fp8_cache_bytes
from rlcore.config import compose
from rlcore.testing.base import ModelSuite
from rlcore.testing.rollouts import requests_for
from rlcore_fsdp.attention import Softmax, Window
from rlcore_fsdp.native import fp8, triton_fp8
from rlcore_fsdp.native.cache import PAGE, Cache, Pool, Span
from rlcore_fsdp.native.cached_pass import Block
from rlcore_fsdp.native.paged_attention import PagedAttention
from rlcore_fsdp.native.rollout import NativeRollout
from rlcore_fsdp.native.runner import TorchRunner
from rlcore_fsdp.native.triton_decoder import TritonDecoder, require_fp8
from rlcore_fsdp.needs import AttentionShape, LayerNeeds
from rlcore_fsdp.triton_attention import TritonAttention

FP8 = {"rollout.kv_cache_dtype": "fp8"}
# The interpreter has no bf16 arithmetic.
PLACES = [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def new_pages_hold_nan(monkeypatch):
    resize = Pool.resize

    def poisoning(pool, size):
        had = pool.size
        resize(pool, size)
        for tensor in pool.tensors:
            tensor[had + 1 :].view(torch.uint8).fill_(255)  # This is NaN in e4m3, bf16 and fp32.

    monkeypatch.setattr(Pool, "resize", poisoning)


def two_turns(driver, first):
    """Return the requests and outputs of a first turn, and of a second that goes on from each sample."""
    outputs = driver.generate(first)
    contexts = [np.append(request.token_ids, output.token_ids) for request, output in zip(first, outputs, strict=True)]
    second = [Request(np.append(ids, [5, 6, 7]).astype(np.int32), Sampling(4), 0) for ids in contexts]
    return first + second, outputs + driver.generate(second)


class Fp8Suite(ModelSuite):
    component = NativeRollout(kv_cache_dtype="fp8")
    architectures = {name: FAMILIES.get(name, {}) for name in ("qwen3", "gemma4_text", "qwen3_5_text")}
    started = testing.RolloutSuite.started


class TestInPlainTorch(Fp8Suite):
    def assert_sampled_from(self, folder, requests, outputs):
        to_rounded, to_plain = gaps(folder, requests, outputs)
        # An error in fp32's last bit can move an element to the next e4m3 value, which shows in a few tokens.
        assert to_rounded.mean() < to_plain.mean() / 20
        assert to_rounded.max() < to_plain.max() / 4

    def test_turns_from_the_prefix_cache(self, each_model):
        with self.started(each_model) as driver:
            requests, outputs = two_turns(driver, requests_for(Sampling(12), [120, 1], samples=2))
            assert driver.wait(driver.rollout.counters())["cached_tokens"] > 3 * 119
            cache = driver.rollout._scheduler.cache
            estimate = _fp8_cache_bytes(driver.rollout._setup.model, 1, 4)
        self.assert_sampled_from(each_model, requests, outputs)
        token_bytes = sum(pool.page_bytes for pool in cache.token_pools) / PAGE
        assert estimate == token_bytes + sum(tensor[0].nbytes for tensor in cache.states.tensors)

    def test_preempted_samples(self, each_model, monkeypatch):
        prefilled = []
        call = TorchRunner.prefill

        def recording(runner, ids, blocks):
            prefilled.extend(block.new for block in blocks if block.prompt.length)
            return call(runner, ids, blocks)

        monkeypatch.setattr(TorchRunner, "prefill", recording)
        self.component = replace(self.component, max_cache_tokens=5 * PAGE, prefix_cache=False)
        requests = [Request(np.arange(2, 30, dtype=np.int32), Sampling(66), seed) for seed in range(3)]
        with self.started(each_model) as driver:
            for pool in driver.rollout._scheduler.cache.pools:
                pool.resize(6)
            outputs = driver.generate(requests)
        assert max(prefilled) >= PAGE  # A sample's own tokens were computed again.
        self.assert_sampled_from(each_model, requests, outputs)

    def test_saved_cache_size_is_taken_only_for_the_same_dtype(self, model):
        self.component = NativeRollout(max_cache_tokens=640)
        with self.started(model) as plain:
            # This is what a checkpoint holds whose release had no kv_cache_dtype.
            plain_state = {"sizing": [0.7, 640, Cpu().memory()[1]], "pages": 3}
            self.component = replace(self.component, kv_cache_dtype="fp8")
            with self.started(model) as small:
                fp8_state = json.loads(json.dumps(small.rollout.state())) | {"pages": 5}
                found = []
                for states in ((fp8_state, plain_state), (plain_state, fp8_state)):
                    for driver, state in zip((plain, small), states, strict=True):
                        driver.rollout.restore(state)
                        found.append(driver.rollout.state()["pages"])
        assert found == [10, 10, 3, 5]

    def test_padded_path_is_refused(self, tmp_path):
        refusal = pytest.raises(UsageError, match=r"padded path, because .* Set rollout.kv_cache_dtype=auto")
        with refusal, self.started(testing.tiny_model(tmp_path, "bloom")):
            pass


@pytest.mark.gpu
class TestInCudaGraphs(Fp8Suite):
    device = Cuda()
    architectures = Fp8Suite.architectures | {"qwen3": {"head_dim": 128}}

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
    def test_turns_while_the_pools_grow(self, each_model, dtype):
        self.dtype = dtype
        with self.started(each_model) as driver:
            requests, outputs = two_turns(driver, requests_for(Sampling(8), [20], samples=2))
            assert driver.rollout._scheduler.decode._graphs or not driver.rollout._transformer.layers.are_static(True)
            for samples in (2, 20):  # The first replays a graph after the pools have moved.
                more = two_turns(driver, requests_for(Sampling(80), [300, 1, 64, 65], samples))
                requests += more[0]
                outputs += more[1]
        to_rounded, to_plain = gaps(each_model, requests, outputs)
        print("gap to rounded keys and values", to_rounded.mean(), "and to plain ones", to_plain.mean())
        # bf16's own errors move many elements to another e4m3 value, so only fp32 tells the two oracles apart.
        assert to_rounded.mean() < (0.05 if dtype == torch.bfloat16 else to_plain.mean() / 5)


@pytest.mark.parametrize(("device", "dtype"), PLACES)
def test_rounding_is_the_same_everywhere_at_any_magnitude(device, dtype):
    torch.manual_seed(0)
    magnitudes = torch.tensor([0, 1e-38, 1e-20, 1e-4, 1, 5e3, 1e30])[:, None, None]
    keys = (torch.randn(7, 3, 24) * torch.logspace(-6, 0, 24) * magnitudes).to(dtype)
    values = (torch.randn(7, 3, 256) * magnitudes).to(dtype)
    # One head has every e4m3 value, and another has the ties between them.
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([(levels[1:] + levels[:-1]) / 2, levels[-1:]])
    values[4, :2, :254] = torch.stack([torch.cat([each, -each]) for each in (levels, ties)])

    plain = fp8.round_heads(keys, values)
    in_triton = triton_fp8.round_heads(keys.to(device), values.to(device))
    for given, found, fused in zip((keys, values), plain[:2], in_triton[:2], strict=True):
        assert torch.equal(found, rounded(given))
        assert torch.equal(fused.cpu(), found)
        assert ((found - given)[2:].abs() <= given[2:].abs().amax(2, keepdim=True) / 20).all()  # Nothing saturates.
    assert torch.equal(plain.values[4, 0, :254], values[4, 0, :254])


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(
    ("shape", "cap", "has_sinks"),
    [
        (AttentionShape(4, 2, 128, 128, Window(), True, 0), 0.0, False),
        (AttentionShape(2, 1, 200, 72, Window(40), False, 0), 3.0, True),  # It is read in parts of a page.
    ],
)
def test_kernels_agree_with_plain_torch_at_extreme_magnitudes(device, dtype, shape, cap, has_sinks):
    torch.manual_seed(0)
    device = torch.device(device)
    softmax = Softmax(shape.key_size**-0.5, cap, torch.randn(shape.heads).to(device, dtype) if has_sinks else None)
    needs = LayerNeeds([shape, replace(shape, source=1)])  # The first layer's pages stay empty.
    model = SimpleNamespace(needs=needs, dtype=dtype, device=device)
    fused = Cache(model, is_fp8=True)
    caches = [Cache(model, is_fp8=True), fused]
    decoder = TritonDecoder(model, fused, 8, compiled=False, graphs=False)
    spans = {cache: [Span(0), Span(70), Span(70)] for cache in caches}

    # A prompt is prefilled in two passes and a sample in one. Then both samples decode, one across a page's end.
    for owners, new in [([0], 60), ([0], 10), ([1], 63), ([1, 2], 1), ([1, 2], 1)]:
        tokens = new * len(owners)
        queries = torch.randn(tokens, shape.heads, shape.key_size) * 1e-4
        keys = torch.randn(tokens, shape.key_heads, shape.key_size) * 2e4 * torch.rand(tokens, shape.key_heads, 1)
        values = torch.randn(tokens, shape.key_heads, shape.value_size) * 1e-9 * torch.rand(tokens, shape.key_heads, 1)
        heads = [each.to(device, dtype) for each in (queries, keys, values)]
        outputs = []
        for cache in caches:
            (pool,) = cache.pools
            cache.grow([{pool: pool.size + 2}], 100)  # The tensors move.
            own = [spans[cache][owner] for owner in owners]
            for span in own:
                cache.extend(span, new)
            blocks = [Block(spans[cache][0] if owners[0] else Span(0), own, new)]
            if cache is fused and new == 1:
                decoder._upload(blocks)
                attend = decoder.attend
            else:
                attend = PagedAttention(pool, blocks, device, TritonAttention if cache is fused else None)
            outputs.append(attend(cache.attentions[1], *heads, softmax).float())
        error = (outputs[1] - outputs[0]).abs().max() / outputs[0].abs().max()
        assert error < (1e-5 if dtype == torch.float32 else 0.03)


def test_gpu_before_ada_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(8, 6), (8, 9)][device.index])
    require_fp8(torch.device("cuda", 1))
    with pytest.raises(UsageError, match=r"This one has 8.6. Set rollout.kv_cache_dtype=auto"):
        require_fp8(torch.device("cuda", 0))


def test_correction_is_on_by_default_and_the_run_resumes(tmp_path):
    settings = scenarios.grpo(tmp_path) | {"trainer.total_steps": 2}
    assert compose("grpo", settings).correction.importance is None
    first = rlcore.run("grpo", settings | FP8 | {"trainer.stop_after_step": 1})
    saved = first.output_dir / "config.yaml"
    config = compose(saved)
    assert (config.components.rollout.kv_cache_dtype, config.correction.importance) == ("fp8", "token")
    last = rlcore.run(saved, {"trainer.stop_after_step": None}).metrics[-1]
    assert last["step"] == 2
    assert 1e-3 < last["logprob_gap/mean"] < 0.1


def test_correction_can_be_turned_off_with_a_warning(tmp_path, caplog):
    settings = scenarios.grpo(tmp_path) | FP8 | {"trainer.total_steps": 1, "correction.importance": None}
    saved = rlcore.run("grpo", settings).output_dir / "config.yaml"
    assert compose(saved).correction.importance is None
    assert compose(saved, FP8).correction.importance == "token"  # as when an earlier run's settings get the option
    assert "Nothing corrects for the rollout's coarser rounding" in caplog.text


def test_sft_samples_its_validation_rows(tmp_path, caplog):
    settings = scenarios.sft(tmp_path) | FP8 | {"trainer.total_steps": 1, "rollout.max_new_tokens": 4}
    messages = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "7"}]
    result = rlcore.run("sft", settings | {"reward.function": "exact", "data.val_files": [{"messages": messages}]})
    assert any(key.startswith("val") and "reward" in key for key in result.metrics[-1])
    assert compose(result.output_dir / "config.yaml", {"data.val_files": "rows"}).correction.importance is None
    assert "Nothing corrects" not in caplog.text
