import numpy as np
import pytest
import torch

from rlcore_fsdp.attention import Window
from rlcore_fsdp.packing import pack
from rlcore_fsdp.tree_attention import FlexAttention


def sequences(seed):
    draw = np.random.default_rng(seed)
    stems = [draw.integers(0, 1000, draw.integers(1, 400), np.int32) for _ in range(3)]
    for _ in range(12):  # each branches off an earlier one, to any depth
        stem = stems[draw.integers(len(stems))]
        stems.append(
            np.append(stem[: draw.integers(1, len(stem) + 1)], draw.integers(0, 3, draw.integers(200), np.int32))
        )
    return stems


def ancestors(tree):
    index = np.arange(len(tree))
    return (index <= index[:, None]) & (index[:, None] < tree.ends)


@pytest.mark.parametrize("seed", range(3))
def test_each_distinct_prefix_is_one_token_that_sees_its_own_past(seed):
    given = sequences(seed)
    tree, paths = pack(given)
    assert len(tree) == len({ids[: end + 1].tobytes() for ids in given for end in range(len(ids))})
    visible = ancestors(tree)
    for ids, path in zip(given, paths, strict=True):
        assert tree.ids[path].tolist() == ids.tolist()
        assert tree.positions[path].tolist() == list(range(len(ids)))
        assert all(np.flatnonzero(visible[node]).tolist() == path[: i + 1].tolist() for i, node in enumerate(path))


@pytest.mark.parametrize("window", [None, 20, 300])
def test_flex_tables_miss_no_visible_pair_and_call_no_masked_block_full(window):
    tree, _ = pack(sequences(1))
    tree = tree.padded(FlexAttention.padded_size(len(tree), 1))
    visible = ancestors(tree) & (tree.positions[:, None] - tree.positions < (window or 10**6))
    blocks = visible.reshape(len(tree) // 128, 128, -1, 128)
    tables = [table[0, 0].numpy() for table in FlexAttention(tree, torch.device("cpu"), Window(window or 0)).tables]
    listed = []
    for counts, indices in zip(tables[::2], tables[1::2], strict=True):
        listed.append(np.array([np.isin(np.arange(len(row)), row[:n]) for n, row in zip(counts, indices, strict=True)]))
    partial, full, partial_by_key, full_by_key = listed
    assert (blocks.any((1, 3)) <= (partial ^ full)).all()
    assert (full <= blocks.all((1, 3))).all()
    assert (partial_by_key == partial.T).all()
    assert (full_by_key == full.T).all()
    assert full.any() or window == 20
