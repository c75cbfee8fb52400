"""All that comes before a run claims a folder or loads a weight."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoints.earlier import EarlierRun, go_on_if_requeued
from rlcore.checkpoints.inputs import Inputs
from rlcore.checkpoints.starting import ModelOpener
from rlcore.compatibility import check_adapters_can_stop, check_combination, check_media, check_predicts_tokens
from rlcore.config import Config, compose
from rlcore.config.recipe import Overrides
from rlcore.contracts import Extent
from rlcore.garbage import uncollected
from rlcore.idle_keys import refuse_idle_keys, refuse_idle_template_options
from rlcore.model import Model
from rlcore.registry import Registry
from rlcore.roles.cast import Cast, columns_needed, open_cast


@dataclass(frozen=True)
class Prepared:
    registry: Registry
    config: Config
    model: Model
    cast: Cast
    extent: Extent
    inputs: Inputs
    opener: ModelOpener
    done: int  # the step of the checkpoint that it goes on from, or 0


def prepare(
    recipe: str | Path, overrides: Overrides, training: bool, adjust: Callable[[Config], None] | None = None
) -> Prepared:
    registry = Registry()
    config = compose(recipe, overrides, registry)
    if adjust:
        adjust(config)
    check_combination(config, training)
    earlier = EarlierRun()
    if training:
        refuse_idle_keys(config)
        go_on_if_requeued(config)
        earlier = EarlierRun.find(config)
    reference_is_start = _anchor_reference(config, earlier)

    opener = ModelOpener(earlier.inputs.models, earlier.homes)
    model = opener.open("policy", config.model)
    check_predicts_tokens(model)
    cast = open_cast(config, model, training, opener.open)
    check_media(config, cast, model)
    with uncollected():
        extent = config.components.source.prepare(config, model, training)
    if training:
        refuse_idle_template_options(config, model)
        check_adapters_can_stop(config, model)
        model.read_side_files()
    inputs = Inputs(opener.origins, extent.answers, dict(extent.code), reference_is_start)
    return Prepared(registry, config, model, cast, extent, inputs, opener, earlier.step)


def _anchor_reference(config: Config, earlier: EarlierRun) -> bool:
    """A run that starts from a checkpoint's weights is held near those, and not near model.path. True if it is."""
    if "ref_logprobs" not in columns_needed(config):
        return False
    start = earlier.start and str(earlier.start)
    if earlier.inputs.reference_is_start:
        start = earlier.inputs.models["reference"].name
    if not start or config.reference.path not in (None, start):
        return False
    config.reference.path = start
    return True
