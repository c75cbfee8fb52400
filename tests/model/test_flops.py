import pytest
import torch
from families import FAMILIES
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from rlcore.builtin.devices import Cpu
from rlcore.config import ModelConfig
from rlcore.contracts import EngineSetup
from rlcore.model.flops import Flops, Reach
from rlcore.model.layer_shapes import layer_shapes
from rlcore.model.memory import Widths
from rlcore.testing import ARCHITECTURES, tiny_model
from rlcore_fsdp.native.cache import Cache
from rlcore_fsdp.stand_in import stand_in

CASES = [*((name, {}) for name in ARCHITECTURES), ("deepseek_v3", {"q_lora_rank": None}), *FAMILIES.items()]
RECURRENCES = ("GatedDeltaNet", "Mamba2Mixer")


@pytest.mark.parametrize(("architecture", "settings"), CASES)
def test_formula_equals_torchs_own_count(tmp_path, architecture, settings):
    if architecture == "llama4_text":  # whose code sends every token through every expert
        settings = settings | {"num_local_experts": 1}
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, architecture, **settings), **eager)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(50)[None])
    flops, counts = Flops.of(model.config), counter.get_flop_counts()
    # The eager path multiplies every pair of tokens, masked or not. What is left over is the rotary angles.
    expected = 50 * (flops.token + flops.head) + 50**2 * sum(flops.pair.values())
    # It runs a recurrence in chunks, whose products are more than the recurrence needs.
    expected -= 50 * 2 * sum(layer.state_products * layer.state for layer in layer_shapes(model.config))
    mixers = [name for name, module in model.named_modules() if type(module).__name__.endswith(RECURRENCES)]
    in_chunks = sum(counts[f"{type(model).__name__}.{name}"][torch.ops.aten.bmm] for name in mixers)
    assert expected == pytest.approx(counter.get_total_flops() - in_chunks, 6e-4 if settings else 2e-4)


def test_only_visible_pairs_count():
    flops = Flops(token=0, head=0, pair={Reach(): 2, Reach(4): 1, Reach(3, is_chunked=True): 100})
    assert flops.of_tokens(2, 7) == sum(2 * seen + min(seen, 4) + 100 * ((seen - 1) % 3 + 1) for seen in range(3, 8))


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "nemotron_h", "lfm2", "gpt_oss", "gemma4_text"])
def test_cache_size_is_that_of_the_native_rollouts_pages(tmp_path, architecture):
    window = {"sliding_window": 128} if "sliding_window" in FAMILIES[architecture] else {}
    folder = tiny_model(tmp_path, architecture, **FAMILIES[architecture] | window)
    with stand_in(EngineSetup(ModelConfig(str(folder)), Cpu(), torch.float32, None)) as transformer:
        held = sum(pool.pages_for(640) * pool.page_bytes for pool in Cache(transformer).pools)
    assert Widths.of(transformer.config).cache_bytes(640, 4) == held
