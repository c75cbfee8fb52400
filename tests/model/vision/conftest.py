import functools

import pytest

from rlcore.testing.vision import tiny_vision_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From an architecture to a model's folder, which tests leave as it is."""

    @functools.cache
    def folder(architecture="qwen2_5_vl", **settings):
        return tiny_vision_model(tmp_path_factory.mktemp(architecture), architecture, **settings)

    return folder
