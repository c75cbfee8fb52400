"""The load-balancing loss, against its formula on transformers' own layers."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from weighted_sum import SHOWN, take_gradient

import rlcore
from rlcore.testing import tiny_model
from rlcore.testing.oracle import assert_tensors_agree


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
def test_gradient_is_that_of_the_sequence_wise_loss(tmp_path, architecture):
    settings = {"model.path": tiny_model(tmp_path, architecture), "engine.moe_aux_loss_coeff": 0.5}
    with rlcore.Session("sft", settings | {"engine.max_tokens_per_micro_batch": 128}) as session:
        groups = session.demonstrations(SHOWN)
        metrics = session.forward_backward(groups, weight=0.3)
        found = take_gradient(session)

    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    routed = []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, output: routed.append(output))
    trajectories = [group.episodes[0].trajectories[0] for group in groups]
    tokens = sum(each.trained.sum() for each in trajectories)
    balance = cross_entropy = 0
    for each in trajectories:
        ids = torch.tensor(each.token_ids[: each.trained.nonzero()[0][-1] + 1]).long()
        trained = torch.tensor(each.trained[1 : len(ids)])
        routed.clear()
        logits = model(ids[None, :-1]).logits[0]
        cross_entropy += torch.nn.functional.cross_entropy(logits[trained], ids[1:][trained], reduction="sum") / tokens
        for logits, _, experts in routed:
            scores = logits.sigmoid() if architecture == "deepseek_v3" else logits.softmax(1)
            shares = experts.flatten().bincount(minlength=scores.shape[1]) * scores.shape[1] / experts.numel()
            balance += (shares * (scores / scores.sum(1, keepdim=True)).mean(0)).sum() * trained.sum() / tokens
    (0.3 * (cross_entropy + 0.5 * balance)).backward()
    assert metrics["aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    expected = {name: each.grad for name, each in model.named_parameters() if ".experts." not in name}
    assert_tensors_agree({name: found[name] for name in expected}, expected, 1e-5)


def test_reinforcement_learning_refuses_it(settings):
    with pytest.raises(rlcore.UsageError, match="supervised training"):
        rlcore.run("grpo", settings | {"engine.moe_aux_loss_coeff": 0.1})
