"""The auxiliary loss, the expert bias and multi-token prediction, against their formulas on transformers' layers."""

import shutil
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from megatron_cases import CP, EP, PP, TP, joined, rewrite, started, stored, with_predictors
from megatron_ranks import on_ranks

from rlcore import UsageError
from rlcore.batches import collate, rows_of
from rlcore.builtin.losses import CrossEntropy
from rlcore.objective import Objective, add_totals, set_weights
from rlcore.testing import tiny_model
from rlcore.testing.base import ragged_groups
from rlcore.testing.oracle import Oracle, assert_tensors_agree

pytestmark = pytest.mark.backend

LAYOUTS = [(1, {}), (4, {TP: 2, CP: 2, EP: 2, "activation_checkpointing": True}), (4, {PP: 2, EP: 2})]


def rows():
    found = rows_of(ragged_groups(prompts=(40, 1, 17)))
    set_weights(found, "token-mean")
    return found


def update(folder, layout):
    """In two calls of two micro-batches, with a look at the gradient between them. The weight is divided out."""
    with started(folder, layout, supervised=True) as engine:
        share, totals = rows()[engine.layout.data_parallel_rank :: engine.layout.data_parallel_size], []
        for parts in ([share[:2], []], [share[2:3], share[3:]]):
            totals += engine.forward_backward(list(map(collate, parts)), Objective(CrossEntropy(), weight=0.25))
            gradients = {name: 4 * tensor for name, tensor in joined(engine.gradients(2**20)).items()}
        engine.step(0.01)
        return engine.layout.data_parallel_rank, add_totals(totals), gradients, joined(engine.weights(2**20))


def updated(workers, folder, layout):
    results = on_ranks(workers, update, folder, layout)
    return add_totals({rank: totals for rank, totals, *_ in results}.values()), *results[-1][2:]


def cross_entropy(logits, row, ahead=1):
    """Summed over the trained tokens that are so far ahead of a state."""
    targets = torch.tensor(row.ids[ahead:]).long().masked_fill(~torch.tensor(row.trained[ahead:]), -100)
    return F.cross_entropy(logits[: len(targets)], targets, reduction="sum")


@pytest.mark.parametrize(("workers", "layout"), LAYOUTS)
@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_moe"])
def test_balance_loss_and_bias_update(tmp_path, architecture, workers, layout):
    oracle = Oracle(tiny_model(tmp_path, architecture, num_hidden_layers=3))
    before, seen, loads, reported = oracle.weights(), {}, dict.fromkeys(oracle.routers, 0), 0
    with ExitStack() as hooks:
        for layer, router in oracle.routers.items():
            hooks.enter_context(router.register_forward_hook(lambda _, __, out, key=layer: seen.update({key: out})))
        for row in rows():
            loss = cross_entropy(oracle.logits([row.ids[:-1]])[0], row)
            for layer, (logits, _, experts) in seen.items():
                scores = logits.sigmoid() if architecture == "deepseek_v3" else logits.softmax(1)
                counts = experts.flatten().bincount(minlength=scores.shape[1])
                shares = (scores / scores.sum(1, keepdim=True)).mean(0)
                balance = row.count * (counts * len(counts) / experts.numel() * shares).sum()
                loss, reported, loads[layer] = loss + 0.5 * balance, reported + balance.item(), loads[layer] + counts
            (loss * row.weight).backward()

    rate = 0.01 * (architecture == "deepseek_v3")
    options = {"moe_aux_loss_coeff": 0.5, "moe_router_bias_update_rate": rate}
    totals, gradients, weights = updated(workers, tmp_path, layout | options)
    assert_tensors_agree(gradients, oracle.gradients(), 1e-5)
    assert totals["aux_loss"] == pytest.approx(reported, 1e-5)
    for layer, load in loads.items() if rate else ():
        name = f"model.layers.{layer}.mlp.gate.e_score_correction_bias"
        torch.testing.assert_close(weights[name], before[name] + rate * (load.double().mean() - load).sign().float())


@pytest.mark.parametrize(
    ("architecture", "workers", "layout"), [*(("deepseek_v3", *each) for each in LAYOUTS), ("glm4_moe", 1, {})]
)
def test_multi_token_loss(tmp_path, architecture, workers, layout):
    files = stored(folder := with_predictors(tmp_path / "model", depth=2, architecture=architecture))
    oracle = Oracle(rewrite(shutil.copytree(folder, tmp_path / "all"), num_hidden_layers=4))
    model, head = oracle.model.model, oracle.model.lm_head
    parts = [
        f"model.layers.{n}.{part}.weight" for n in (2, 3) for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    ]
    extra, reported = {name: files[name].requires_grad_() for name in parts}, 0

    def through(layers, hidden):
        turn = model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        mask = torch.full((1, 1, hidden.shape[1], hidden.shape[1]), -torch.inf).triu(1)
        for layer in layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=turn)
        return hidden

    def norm(hidden, layer, part):
        return F.rms_norm(hidden, (64,), extra[f"model.layers.{layer}.{part}.weight"], model.config.rms_norm_eps)

    for row in rows():
        embedded = model.embed_tokens(torch.tensor(row.ids)[None])
        hidden = model.norm(through(model.layers[:2], embedded))
        loss = cross_entropy(head(hidden)[0], row)
        for depth, layer in enumerate((2, 3)[: len(row.ids) - 2], 1):
            both = torch.cat([norm(embedded[:, depth:], layer, "enorm"), norm(hidden[:, :-1], layer, "hnorm")], 2)
            projected = F.linear(both, extra[f"model.layers.{layer}.eh_proj.weight"])
            hidden = norm(through([model.layers[layer]], projected), layer, "shared_head.norm")
            further = cross_entropy(head(hidden)[0], row, depth + 1) / 2
            loss, reported = loss + 0.3 * further, reported + further.item()
        (loss * row.weight).backward()

    totals, gradients, weights = updated(workers, folder, layout | {"mtp_loss_scaling_factor": 0.3})
    assert_tensors_agree(gradients, oracle.gradients() | {name: each.grad for name, each in extra.items()}, 1e-5)
    assert totals["mtp_loss"] == pytest.approx(reported, 1e-5)
    assert weights.keys() == files.keys()
    assert torch.equal(weights["model.layers.3.shared_head.head.weight"], weights["lm_head.weight"])
    assert torch.equal(weights["model.layers.2.embed_tokens.weight"], weights["model.embed_tokens.weight"])


@pytest.mark.parametrize("key", ["moe_aux_loss_coeff", "moe_router_bias_update_rate", "mtp_loss_scaling_factor"])
def test_they_are_refused_in_rl_and_on_a_dense_model(tmp_path, key):
    with pytest.raises(UsageError, match=f"{key} is for supervised"), started(with_predictors(tmp_path), {key: 0.1}):
        pass
    with (
        pytest.raises(UsageError, match=f"{key} needs a model"),
        started(tiny_model(tmp_path), {key: 0.1}, supervised=True),
    ):
        pass
