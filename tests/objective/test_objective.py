import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlcore import RunError, Scored, Tokens, batches, logprobs
from rlcore.batches.planning import plan
from rlcore.builtin.advantages import Grpo
from rlcore.builtin.losses import Clipped
from rlcore.objective import Objective, set_weights
from rlcore.testing.base import micro_batches, ragged_groups

SIZES = (1, 3, 9, 27)


def ragged_rows(aggregation="token-mean"):
    rows = batches.rows_of(ragged_groups([5], SIZES))
    batches.set_column(rows, "advantages", torch.arange(40.0).cos())
    batches.set_column(rows, "ref_logprobs", torch.arange(40.0).sin())
    set_weights(rows, aggregation)
    return rows


@pytest.mark.parametrize("selections", [[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0], [1], [2], [3]]])
@pytest.mark.parametrize(
    ("aggregation", "formula"),
    [
        ("token-mean", lambda rows: torch.cat(rows).mean()),
        ("seq-mean-token-sum", lambda rows: sum(row.sum() for row in rows) / 4),
        ("seq-mean-token-mean", lambda rows: sum(row.mean() for row in rows) / 4),
    ],
)
def test_micro_batches_add_up_to_the_full_batchs_gradient(selections, aggregation, formula):
    rows, values = ragged_rows(aggregation), torch.linspace(-2, -1, 40, requires_grad=True)
    batch = batches.collate(rows)
    shift = batch["trained", "ref_logprobs"] - values
    per_token = -batch["trained", "advantages"] * values + 0.1 * (shift.exp() - shift - 1)
    (expected,) = torch.autograd.grad(formula(per_token.split(SIZES)), values)
    for part, selection in zip(micro_batches(rows, selections), selections, strict=True):
        own = torch.cat([values.split(SIZES)[index] for index in selection])
        Objective(Clipped(), 0.1)(part, TensorDict({"logprobs": own, "entropy": own}))[0].backward()
    torch.testing.assert_close(values.grad, expected)


def test_loss_that_reduces_its_values_is_refused():
    outputs = TensorDict({"logprobs": torch.zeros(40, requires_grad=True), "entropy": torch.zeros(40)})
    with pytest.raises(RunError, match="one value per trained token"):
        Objective(lambda tokens: tokens.logprobs.mean())(batches.collate(ragged_rows()), outputs)


def test_clipped_loss_stops_pushing_past_each_bound():
    values = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.25]).log().requires_grad_()
    loss = Clipped(0.2, 0.3)(Tokens(values, torch.zeros(5), torch.tensor([1.0, 1, -1, -1, 1]), torch.arange(5)))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.3, -0.5, 1.5, 0.8, -1.25])
    assert values.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0, -1.25])


def test_grpo_normalises_within_a_group_and_gives_equal_rewards_nothing():
    rewards, group = torch.tensor([1, 2, 6, 0.1, 0.1, 0.1]), torch.tensor([0, 0, 0, 1, 1, 1])
    advantages = Grpo()(Scored([], rewards, group, []))
    assert advantages[:3].tolist() == pytest.approx([value / math.sqrt(7) for value in (-2, -1, 3)], 1e-5)
    assert not advantages[3:].any()


def test_top_k_renormalises_over_the_kept_ids():
    head = logprobs.Head(torch.tensor([[0.5], [0.3], [0.2]]).log())
    targets = logprobs.Targets(torch.tensor([0]), torch.ones(1), torch.tensor([2]), torch.tensor([0, 1]))
    assert logprobs.token_outputs(torch.ones(1, 1), head, targets)["logprobs"].exp().item() == pytest.approx(0.5 / 0.8)


@pytest.mark.parametrize("truncated", [False, True])
def test_chunks_give_the_values_and_gradients_of_whole_logits(monkeypatch, truncated):
    monkeypatch.setattr("rlcore.logprobs.chunked._CPU_CHUNK", 1)
    monkeypatch.setattr("rlcore.logprobs.chunked._LOGITS_PER_THREAD", 7 * 50)
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((300, 8), (50, 8), (50,))]
    ids, temperature = torch.randint(50, (300,)), torch.rand(300) + 0.5
    keep = (torch.rand(300, 50) < (0.3 if truncated else 1)).scatter(1, ids[:, None], True)
    kept = (keep.sum(1), keep.nonzero()[:, 1]) if truncated else ()
    head, targets = logprobs.Head(weight, bias, 0.7, 4.0), logprobs.Targets(ids, temperature, *kept)
    found = tuple(logprobs.token_outputs(hidden, head, targets).values())

    logits = 4 * (0.7 * torch.nn.functional.linear(*inputs) / 4).tanh() / temperature[:, None]
    distribution = torch.distributions.Categorical(logits=logits.masked_fill(~keep, -1e9))
    expected = distribution.log_prob(ids), distribution.entropy()
    torch.testing.assert_close(found, expected)
    upstream = [torch.randn(300), torch.randn(300)]
    gradients = [torch.autograd.grad(outputs, inputs, upstream) for outputs in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    # Free memory decides whether the logits are kept, so that must not change a bit.
    kept = tuple(logprobs.token_outputs(hidden, head, targets, keeps_logits=True).values())
    monkeypatch.delattr("rlcore.logprobs.chunked.raw_logits")
    torch.testing.assert_close(torch.autograd.grad(kept, inputs, upstream), gradients[0], atol=0, rtol=0)


def test_statistics_by_blocks_as_compiled_code_has_them(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    torch.manual_seed(0)
    logits = torch.randn(40, 512) * torch.logspace(-2, 2, 40)[:, None]
    ids, temperature = torch.randint(512, (40,)), torch.rand(40) + 0.5
    distribution = torch.distributions.Categorical(logits=logits.double() / temperature[:, None])
    found = logprobs.from_logits(logits, logprobs.Targets(ids, temperature))
    expected = distribution.log_prob(ids).float(), distribution.entropy().float()
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-6)


@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_plan_deals_each_sequence_once_within_the_budget(ranks):
    groups = np.repeat(np.arange(9), 5)
    prefixes = 20 + 10 * groups
    lengths = prefixes + np.random.default_rng(0).integers(1, 250, len(groups))
    shares = plan(lengths.tolist(), prefixes.tolist(), groups.tolist(), ranks, 300, lambda start, stop: stop - start)
    assert len(shares) == ranks
    assert len(set(map(len, shares))) == 1
    assert sorted(index for share in shares for part in share for index in part) == list(range(len(groups)))
    for part in (part for share in shares for part in share if len(part) > 1):
        assert (lengths - prefixes)[part].sum() + sum(set(prefixes[part])) <= 300
