import pytest
import torch
from picture_checks import check_engine, check_ranks, engine_on, expectation, joined
from pictures import OBJECTIVE, VisionOracle, rows
from runs import SUPPORT, finish, python, start

from rlcore.model.vision import IMAGE_TYPES
from rlcore.testing.base import micro_batches
from rlcore.testing.oracle import assert_tensors_agree


@pytest.mark.parametrize("architecture", IMAGE_TYPES)
def test_packed_rows_have_the_logprobs_and_gradients_of_each_alone(tiny, architecture):
    check_engine(tiny(architecture))


def test_bfloat16_with_recomputation(tiny):
    check_engine(tiny("qwen3_vl"), dtype=torch.bfloat16, activation_checkpointing=True)


def test_each_image_is_encoded_once(tiny):
    groups, seen = VisionOracle(tiny()).groups(), []
    with engine_on(tiny()) as engine:
        engine.transformer.model.model.visual.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
        engine.forward(micro_batches(rows(groups), [range(12)]))
    assert seen == [sum({each.key: each.patches for group in groups for each in group.prompt.media}.values())]


def test_micro_batches_with_and_without_images_in_one_process(tiny):
    check_ranks(*expectation(tiny()))


def test_adapters_and_a_frozen_encoder_under_fsdp_in_bfloat16(tiny):
    batches = micro_batches(rows(VisionOracle(tiny()).groups()), [range(12)])
    for model in ({"lora_rank": 4}, {"freeze_vision": True}):
        found = []
        for sharded in (False, True):
            with engine_on(tiny(), dtype=torch.bfloat16, model=model, param_offload=sharded) as engine:
                engine.forward_backward(batches, OBJECTIVE)
                found.append(joined(engine.gradients(2**20)))
        assert_tensors_agree(*found, 0.02)


def test_rank_without_an_image_and_ulysses_give_the_single_process_gradient(tiny):
    folders = map(tiny, ["qwen2_5_vl", "qwen3_vl", "idefics3", "qwen3_5", "gemma3", "gemma4", "mistral3"])
    status, output = finish(start(python(SUPPORT / "picture_checks.py", *folders, ranks=2)), 300)
    assert status == 0, output
