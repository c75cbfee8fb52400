import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from rlcore.flops import Flops
from rlcore.testing import ARCHITECTURES, tiny_model


@pytest.mark.parametrize(
    ("architecture", "settings"), [*((a, {}) for a in ARCHITECTURES), ("deepseek_v3", {"q_lora_rank": None})]
)
def test_formula_equals_torchs_own_count(tmp_path, architecture, settings):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, architecture, **settings), **eager)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(50)[None])
    flops = Flops.of(model.config)
    # The eager path multiplies every pair of tokens, masked or not. What is left over is the rotary angles.
    assert 50 * (flops.token + flops.head) + 50**2 * flops.layers * flops.pair == pytest.approx(
        counter.get_total_flops(), 2e-4
    )


def test_only_visible_pairs_count():
    flops = Flops(token=0, head=0, pair=1, layers=3, sliding_layers=1, window=4)
    assert flops.of_tokens(2, 7) == sum(2 * seen + min(seen, 4) for seen in range(3, 8))
