import os
from pathlib import Path

import pytest
from runs import finish, python, start
from te_signatures import SOURCE

pytestmark = pytest.mark.backend


def test_every_call_fits_the_packages_signature_and_the_gradient_is_right():
    if not SOURCE.is_dir() and not os.environ.get("CI"):
        pytest.skip(f"`make test` puts Transformer Engine's source in {SOURCE}")
    status, output = finish(start(python(Path(__file__).with_name("support") / "te_check.py")))
    assert status == 0, output
    layers = {"Linear.forward", "GroupedLinear.forward", "DotProductAttention.forward", "moe_permute_with_probs"}
    fp8 = {"fp8_autocast", "Float8BlockScaling.__init__", "Fp8Padding.forward", "checkpoint"}
    assert layers | fp8 <= set(output.partition("called:")[2].split())
