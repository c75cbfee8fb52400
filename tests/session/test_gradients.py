"""The gradient of two calls of forward_backward is the weighted sum of each alone, however the session is spread."""

import pytest
import scenarios
import torch
from runs import run_all
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from weighted_sum import ROWS, SHOWN, check_weighted_sum, take_gradient

import rlcore
from rlcore.testing.oracle import assert_tensors_agree

MEGATRON = {"engine": "megatron", "engine.tensor_model_parallel_size": 2}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return scenarios.grpo(tmp_path_factory.mktemp("gradients"), "qwen3")


@pytest.fixture(scope="module")
def of_one_process(settings):
    return check_weighted_sum(settings)


@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param([{}, {"engine.ulysses_sequence_parallel_size": 2}], id="fsdp"),
        pytest.param([{"engine": "megatron"}, MEGATRON], id="megatron", marks=pytest.mark.backend),
    ],
)
def test_two_ranks_add_up_to_the_gradient_of_one_process(settings, of_one_process, layouts, tmp_path):
    run_all(tmp_path, [settings | layout for layout in layouts], ranks=2, script="weighted_sum.py")
    for number in range(len(layouts)):
        assert_tensors_agree(load_file(tmp_path / f"gradient-{number}"), of_one_process, 1e-4)


@pytest.mark.backend
def test_ray_workers_add_up_to_the_gradient_of_one_process(settings, of_one_process, tmp_path):
    run_all(tmp_path, [settings | {"launcher": "ray", "launcher.workers": 2}], script="weighted_sum.py")
    assert_tensors_agree(load_file(tmp_path / "gradient-0"), of_one_process, 1e-4)


def test_given_advantages_and_an_sft_loss_give_the_gradient_of_plain_transformers(settings):
    model = AutoModelForCausalLM.from_pretrained(settings["model.path"], dtype=torch.float32)

    def logprobs(episode):
        (trajectory,) = episode.trajectories
        ids = torch.tensor(trajectory.token_ids).long()
        every = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        return every[torch.tensor(trajectory.trained[1:])]

    with rlcore.Session("grpo", settings) as session:
        groups = session.sample(ROWS)
        shown = session.demonstrations(SHOWN)
        episodes = [episode for group in groups for episode in group.episodes]
        for number, episode in enumerate(episodes):
            episode.advantage = number - 3.0
        assert torch.allclose(session.logprobs(groups)[1][2], logprobs(groups[1].episodes[2]), atol=1e-5)
        session.forward_backward(groups)
        session.forward_backward(shown, loss="cross_entropy", advantage="constant", weight=0.1)
        found = take_gradient(session)
    rl = torch.cat([-episode.advantage * logprobs(episode) for episode in episodes]).mean()
    sft = -torch.cat([logprobs(group.episodes[0]) for group in shown]).mean()
    (rl + 0.1 * sft).backward()
    assert_tensors_agree(found, {name: weight.grad for name, weight in model.named_parameters()}, 1e-5)
