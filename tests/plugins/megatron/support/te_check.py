"""Runs the engine on te_signatures, in a process of its own, since Megatron looks for the package on import."""

import sys
import tempfile
from pathlib import Path

import te_signatures

sys.meta_path.append(te_signatures.Finder())

from megatron_cases import TEXT_MODELS, as_released  # noqa: E402

from rlcore import testing  # noqa: E402
from rlcore_megatron.engine import MegatronEngine  # noqa: E402

suite = testing.EngineSuite()
for architecture, options in [
    ("qwen2", {}),
    ("deepseek_v3", {"fp8": "hybrid", "activation_checkpointing": True}),
    ("qwen3_5_moe_text", {}),
]:
    suite.component = MegatronEngine(**options)
    with tempfile.TemporaryDirectory() as folder:
        model = (as_released if architecture in TEXT_MODELS else suite.write_model)(Path(folder), architecture)
        suite.test_gradient_is_that_of_a_padded_forward_pass(model)
        suite.test_weights_are_those_of_the_files_in_bounded_buckets(model)
assert all(arguments.get("is_first_microbatch") is None for _, arguments in te_signatures.calls), "weights are cached"
print("called:", *{name for name, _ in te_signatures.calls})
