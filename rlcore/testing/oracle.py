"""The suites compare with transformers' plain forward pass, in fp32 on the CPU, with whole logits."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForTokenClassification
from transformers.modeling_layers import GradientCheckpointingLayer

from rlcore.episodes import Trajectory
from rlcore.model.vision import auto_class, language_tower
from rlcore.weights.adapters import PREFIX


class Oracle:
    """Computes the expected outputs and gradients of a model's folder, with no packing, KV cache or fused kernel."""

    def __init__(self, folder: Path, value_head: bool = False) -> None:
        kind = AutoModelForTokenClassification if value_head else auto_class(AutoConfig.from_pretrained(folder))
        self.model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def logits(self, sequences: Sequence[Any]) -> Tensor:
        """Return [sequences, longest, vocabulary] for sequences of token ids, which are padded on the right."""
        rows = [torch.as_tensor(ids).long() for ids in sequences]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        return self.model(input_ids=pad_sequence(rows, batch_first=True), attention_mask=mask, use_cache=False).logits

    def score(self, trajectories: Sequence[Trajectory], temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and the entropy of the trained tokens, over their kept ids if they have any."""
        logprobs = []
        entropy = []
        for trajectory, logits in zip(trajectories, self.logits([t.token_ids for t in trajectories]), strict=True):
            for index, place in enumerate(trajectory.trained.nonzero()[0]):
                kept = trajectory.kept_ids[index].tolist() if trajectory.kept_ids else list(range(logits.shape[1]))
                distribution = torch.distributions.Categorical(logits=logits[place - 1, kept] / temperature)
                logprobs.append(distribution.logits[kept.index(trajectory.token_ids[place])])
                entropy.append(distribution.entropy())
        return torch.stack(logprobs), torch.stack(entropy)

    def values(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """Return the value of the state before each trained token."""
        outputs = zip(trajectories, self.logits([t.token_ids for t in trajectories]), strict=True)
        return torch.cat([values[t.trained.nonzero()[0] - 1, 0] for t, values in outputs])

    @torch.no_grad()
    def merge(self, adapter: Mapping[str, Tensor], scale: float) -> None:
        """Add `scale` times B @ A to each linear layer that the adapter has matrices for, under peft's names."""
        for name, down in adapter.items():
            if name.endswith(".lora_A.weight"):
                up = adapter[name.replace(".lora_A.", ".lora_B.")]
                weight = self.model.get_parameter(name.removeprefix(PREFIX).replace(".lora_A.", "."))
                weight += scale * up.float() @ down.float()

    @property
    def routers(self) -> dict[int, Any]:
        """The routers that return their logits, weights and experts, by the index of their layer."""
        layers = enumerate(m for m in language_tower(self.model).modules() if isinstance(m, GradientCheckpointingLayer))
        modules = ((index, module) for index, layer in layers for module in layer.modules())
        return {i: m for i, m in modules if type(m).__name__.endswith("Router") and not isinstance(m, torch.nn.Linear)}

    def experts(self, ids: Any) -> Tensor:
        """Return the chosen experts as [tokens, layers, top-k], sorted, with -1 in dense layers."""
        config = self.model.config.get_text_config()
        chosen = torch.full((len(ids), config.num_hidden_layers, config.num_experts_per_tok), -1)
        with ExitStack() as hooks:
            for index, router in self.routers.items():
                keep = chosen[:, index].copy_
                hooks.enter_context(router.register_forward_hook(lambda _, __, out, keep=keep: (keep(out[2]), out)[1]))
            self.logits([ids])
        return chosen.sort().values

    @contextmanager
    def routed(self, experts: Sequence[Any]) -> Iterator[None]:
        """Make the routers choose these experts, a [tokens, layers, top-k] for each sequence of the next call."""
        padded = pad_sequence([torch.as_tensor(each).long() for each in experts], batch_first=True, padding_value=-1)
        for index, router in self.routers.items():
            router.forward = _Choosing(router.forward, router.num_experts, padded[:, :, index].flatten(0, 1))
        yield
        for router in self.routers.values():
            del router.forward

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors as `save_pretrained` writes them, under their names in the files."""
        return self._as_saved({})

    def gradients(self) -> dict[str, Tensor]:
        """Return the gradients under the names in the files. Buffers have none, and are left out."""
        state = self.model.state_dict(keep_vars=True)
        filled = {name: torch.full_like(t, 0 if t.requires_grad else torch.nan) for name, t in state.items()}
        saved = self._as_saved({name: filled[name] if t.grad is None else t.grad for name, t in state.items()})
        return {name: saved[name] for name in self.weights() if not saved[name].isnan().all()}

    def _as_saved(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder, state_dict=state or None)
            return {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}


class _Choosing(TorchFunctionMode):
    def __init__(self, forward: Any, count: int, chosen: Tensor) -> None:
        super().__init__()
        self._forward = forward
        self._count = count
        self._chosen = chosen

    def __call__(self, hidden: Tensor) -> Any:
        with self:
            return self._forward(hidden)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.topk and args[0].shape[1:] == (self._count,):
            indices = torch.where(self._chosen < 0, result.indices, self._chosen)
            return args[0].gather(1, indices), indices
        return result


def assert_tensors_agree(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> None:
    """Require the same names, and a relative L2 error of at most `tolerance` for each tensor."""
    assert sorted(found) == sorted(expected)
    # A tensor that is 0 by symmetry holds only the rounding of the others.
    floor = 1e-3 * max(tensor.double().norm().item() for tensor in expected.values())
    for name, tensor in expected.items():
        error = (found[name].cpu().double() - tensor).norm().item() / max(tensor.double().norm().item(), floor)
        assert error <= tolerance, f"{name} is off by {error:.2g}"
