"""Matches an engine's tensors with those of a checkpoint that names them in an earlier way.

Some checkpoints of format version 1 hold a multimodal model as a text model. They name the language tower as the whole
model. They lack the other towers, or hold adapters and optimiser state for them. No gradient reached those towers, so
the model's own files still have their values. Other such checkpoints add a prefix that the files lack.
"""

import re
from collections.abc import Mapping, Sequence

from rlcore.weights import require_tensors
from rlcore.weights.storage import Folder
from rlcore.weights.tensor_names import text_name

_TOWER = re.compile(r"visual\.|vision|audio|multi_modal_projector|vqmodel")

Shapes = Mapping[str, Sequence[int]]


def stored_names(folder: Folder, stored: Shapes, needed: Shapes) -> dict[str, str]:
    """Return the checkpoint's name for each tensor to read, or raise UsageError if it does not fit the model."""
    spellings = {name.partition(".")[2]: name for name in stored}
    spellings |= {text_name(name): name for name in stored} | {name: name for name in stored}
    has_towers = any(map(_TOWER.search, stored))
    wanted = [name for name in needed if has_towers or not _TOWER.search(name)]
    names = {name: spellings.get(name) or spellings.get(text_name(name), name) for name in wanted}
    read = set(names.values())
    relevant = {name: shape for name, shape in stored.items() if name in read or not _TOWER.search(name)}
    require_tensors(folder, relevant, {names[name]: needed[name] for name in wanted})
    return names
