"""All that comes before a run claims a folder or loads a weight."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlcore.compatibility import check_adapters_can_stop, check_combination, check_media, check_predicts_tokens
from rlcore.config import Config, compose
from rlcore.config.recipe import Overrides
from rlcore.contracts import Extent
from rlcore.garbage import uncollected
from rlcore.model import Model
from rlcore.registry import Registry
from rlcore.roles.cast import Cast, open_cast


@dataclass(frozen=True)
class Prepared:
    registry: Registry
    config: Config
    model: Model
    cast: Cast
    extent: Extent


def prepare(
    recipe: str | Path, overrides: Overrides, training: bool, adjust: Callable[[Config], None] | None = None
) -> Prepared:
    registry = Registry()
    config = compose(recipe, overrides, registry)
    if adjust:
        adjust(config)
    check_combination(config, training)
    model = Model.open(config.model)
    check_predicts_tokens(model)
    cast = open_cast(config, model, training)
    check_media(config, cast, model)
    with uncollected():
        extent = config.components.source.prepare(config, model, training)
    if training:
        check_adapters_can_stop(config, model)
        model.read_side_files()
    return Prepared(registry, config, model, cast, extent)
