"""Checks that two calls of forward_backward add up. As a script, it does so for each set of settings in a JSON file."""

import json
import sys
from pathlib import Path

import rlcore
from rlcore.testing.oracle import assert_tensors_agree

ROWS = [{"question": f"What is {'1 + ' * number}1?", "answer": number + 1} for number in range(3)]
SHOWN = [{"question": "a" * length, "answer": "bc" * length} for length in (1, 9, 4, 20, 2)]


def _gradient(engine):
    return {
        name: t.float().cpu().contiguous().clone() for bucket in engine.gradients(2**20) for name, t in bucket.items()
    }


def gradient_of(session):
    return session.run(session.policy.call(_gradient))[0]


def take_gradient(session):
    """A step at a rate of 0 then clears it, and leaves the weights as they are."""
    gradient = gradient_of(session)
    session.optim_step(lr=0)
    return gradient


def check_weighted_sum(settings, tolerance=1e-5):
    """Returns the gradient of both calls together."""
    supervised = {"loss": "cross_entropy", "advantage": "constant"}
    with rlcore.Session("grpo", settings) as session:
        shown = session.demonstrations(SHOWN)
        groups = session.sample(ROWS)
        session.forward_backward(groups, weight=0.7)
        session.forward_backward(shown, weight=0.1, **supervised)
        both = take_gradient(session)
        session.forward_backward(groups)
        of_rl = take_gradient(session)
        session.forward_backward(shown, **supervised)
        of_sft = take_gradient(session)
    assert all(any(t.any() for t in each.values()) for each in (of_rl, of_sft))
    assert_tensors_agree(both, {name: 0.7 * of_rl[name] + 0.1 * of_sft[name] for name in both}, tolerance)
    return both


if __name__ == "__main__":
    from safetensors.torch import save_file

    for number, settings in enumerate(json.loads(Path(sys.argv[1]).read_text())):
        save_file(check_weighted_sum(settings, 1e-4), Path(sys.argv[1]).with_name(f"gradient-{number}"))
