"""Describes what each layer of a packed model needs from the engine and the rollout, as the probe records it."""

from dataclasses import dataclass, field

from rlcore_fsdp.attention import Window

DEFERRED_UPDATES = 3  # Decoding with Triton defers this many updates of a state, and writes it with the next one.
DECAY_SLOTS = 16  # A deferred update holds its decay once for each block of V, and has room for this many blocks.


@dataclass(frozen=True)
class AttentionShape:
    """Describes one attention call, from which the kernel is chosen and the KV cache is sized."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: Window
    has_plain_softmax: bool  # It has neither a soft cap nor sinks.
    source: int  # The attention layer whose keys and values it reads. That is its own index, unless it shares them.


@dataclass(frozen=True)
class ConvolutionShape:
    """Describes one depthwise causal convolution of a recurrent layer."""

    channels: int
    width: int  # The kernel size, in tokens.


@dataclass(frozen=True)
class ScanShape:
    """Describes one linear-attention scan, whose state is [heads, key_size, value_size]."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    has_betas: bool  # It follows the delta rule.

    @property
    def deferred_updates(self) -> tuple[int, int, int]:
        """The shape of a state's list of deferred updates, which recurrent/step_kernels.py describes."""
        return self.heads, DEFERRED_UPDATES, self.key_size + self.value_size + DECAY_SLOTS


@dataclass
class LayerNeeds:
    """Lists the operations that cross tokens, in the order in which a forward pass calls them."""

    attentions: list[AttentionShape] = field(default_factory=list)
    convolutions: list[ConvolutionShape] = field(default_factory=list)
    scans: list[ScanShape] = field(default_factory=list)

    @property
    def has_state(self) -> bool:
        """Whether the model has recurrent layers."""
        return bool(self.convolutions or self.scans)
