"""An `auto` micro-batch that runs out of memory is tried smaller, where that cannot change the gradient."""

from dataclasses import dataclass

import pytest
import torch
from runs import weights
from weighted_sum import SHOWN

import rlcore
from rlcore.testing.oracle import assert_tensors_agree
from rlcore_fsdp.engine import FsdpEngine


@dataclass
class Cramped(FsdpEngine):
    """Asks the real allocator for too much in the middle of any pass over more than `room` tokens."""

    room: int = 150

    def _score(self, batch):
        def allocate(tensor):
            torch.empty(2**60 if tensor.shape[1] > self.room else 0, dtype=torch.uint8)

        def watch(module, inputs, output):
            # By then the later layers have their gradient.
            output.register_hook(allocate) if output.requires_grad else allocate(output)

        with self.transformer.layers.modules[0].register_forward_hook(watch):
            return super()._score(batch)


def test_run_goes_on_with_the_same_weights(settings, tmp_path, caplog):
    settings |= {"algorithm.kl_coef": 0.1, "algorithm.epochs": 2, "optim.eps": 1e-3, "data.train_batch_size": 5}
    expected = rlcore.run("grpo", settings | {"trainer.output_dir": tmp_path / "roomy"})
    found = rlcore.run("grpo", settings | {"engine": Cramped})
    assert "Memory ran out in the reference" in caplog.text and "Memory ran out in the policy" in caplog.text
    as_tensors = [{name: torch.tensor(t) for name, t in weights(each.model_path).items()} for each in (found, expected)]
    assert_tensors_agree(*as_tensors, 1e-5)


def test_half_made_gradient_is_discarded_and_an_earlier_one_is_never_lost_silently(settings):
    sft = {"model.path": settings["model.path"]}
    with rlcore.Session("sft", sft) as roomy, rlcore.Session("sft", sft | {"engine": Cramped}) as cramped:
        shown = roomy.demonstrations(SHOWN)
        cramped.forward_backward(shown[:1])
        with pytest.raises(rlcore.RunError, match="Memory ran out"):
            cramped.forward_backward(shown)
        with pytest.raises(rlcore.UsageError, match="Repeat every call"):
            cramped.forward_backward(shown)
        for session in (roomy, cramped):
            session.forward_backward(shown)
        assert cramped.optim_step()["grad_norm"] == pytest.approx(roomy.optim_step()["grad_norm"], rel=1e-5)


@pytest.mark.parametrize(
    "keys", [{"engine.max_tokens_per_micro_batch": 1000}, {"engine.room": 10}, {"loss": "clip_cov"}]
)
def test_pass_that_cannot_be_made_smaller_ends_the_run_with_the_remedy(settings, keys):
    with pytest.raises(rlcore.RunError, match="activation_checkpointing=true"):
        rlcore.run("grpo", settings | {"engine": Cramped, "data.train_batch_size": 5} | keys)
