import functools

import pytest

from rlcore.testing.vision import tiny_vision_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From an architecture to a model's folder, which tests leave as it is."""
    return functools.cache(
        lambda name="qwen2_5_vl", seed=0: tiny_vision_model(tmp_path_factory.mktemp(name), name, seed)
    )
