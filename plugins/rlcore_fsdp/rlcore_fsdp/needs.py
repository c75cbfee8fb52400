"""What each layer of a packed model needs from the engine and the rollout. rlcore_fsdp.probe records it."""

from dataclasses import dataclass, field

from rlcore_fsdp.attention import Window


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: Window
    has_plain_softmax: bool  # it has neither a soft cap nor sinks
    source: int  # the attention layer whose keys and values it reads: its own index, unless it shares them


@dataclass(frozen=True)
class ConvolutionShape:
    channels: int
    width: int  # in tokens


@dataclass(frozen=True)
class ScanShape:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    has_betas: bool  # it follows the delta rule


@dataclass
class LayerNeeds:
    """Each list is in the order in which a forward pass makes its calls."""

    attentions: list[AttentionShape] = field(default_factory=list)
    convolutions: list[ConvolutionShape] = field(default_factory=list)
    scans: list[ScanShape] = field(default_factory=list)

    @property
    def has_state(self) -> bool:
        return bool(self.convolutions or self.scans)
