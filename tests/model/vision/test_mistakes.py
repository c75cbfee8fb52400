"""No image is dropped, swapped or turned without a word."""

import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from rlcore import UsageError
from rlcore.cli.checking import check
from rlcore.config import DataConfig, ModelConfig
from rlcore.data.prompts import load_prompts
from rlcore.episodes import without_media
from rlcore.model import Model
from rlcore_algos.tools.functions import as_result

PIXELS = np.full((20, 30, 3), 90, np.uint8)


@pytest.fixture
def model(tiny):
    return Model.open(ModelConfig(str(tiny("qwen2_5_vl"))))


def load(model, **row):
    return load_prompts("train", DataConfig([row]), model)[0]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "<image>Q", "Image": PIXELS},
        {"question": "<image>Q", "images": [], "image": PIXELS},
        {
            "prompt": [
                {"role": "user", "content": [{"type": "image", "index": 0, "text": ""}, {"type": "text", "text": "Q"}]}
            ],
            "images": [PIXELS],
        },
    ],
)
def test_image_is_found_and_a_model_of_text_gets_a_word_for_it(model, row):
    prompt = load(model, **row)
    assert [media.size for media in prompt.media] == [(1, 20, 30)]
    assert without_media(prompt) == [{"role": "user", "content": "[image]Q"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "<image>Q", "image_path": "a.png"}, "nothing in a column named images"),
        ({"prompt": [{"role": "user", "content": "Q", "images": ["a.png"]}]}, "its own key images"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image", "image": PIXELS}]}], "images": [PIXELS]},
            "0 places",
        ),
        ({"question": "Q", "images": [PIXELS.transpose(2, 0, 1)]}, "height, width, 3"),
        ({"question": "Q", "images": [Image.new("F", (20, 20), 0.5)]}, "range is unknown"),
    ],
)
def test_row_whose_image_would_be_lost_is_named(model, row, message):
    with pytest.raises(UsageError, match=f"row 1: .*{message}"):
        load(model, **row)


def test_file_that_has_changed_is_not_taken_for_the_old_one(model, tmp_path):
    Image.fromarray(PIXELS).save(file := tmp_path / "a.png")
    (media,) = load(model, question="Q", images=[str(file)]).media
    Image.fromarray(PIXELS + 1).save(file)
    with pytest.raises(ValueError, match="other contents"):
        model.vision.tensors(media)


def test_misspelt_option_of_the_processor_is_refused(tiny):
    with pytest.raises(UsageError, match="no option max_pixel"):
        Model.open(ModelConfig(str(tiny("qwen2_5_vl")), processor_kwargs={"max_pixel": 256}))


def test_video_is_upright(model, tmp_path):
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, 16:] = 255
    with av.open(file := str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", 2, width=32, height=16)
        stream.set_display_rotation(90)  # anticlockwise, so the white right half is on top
        for frame in [*[av.VideoFrame.from_ndarray(pixels, "rgb24") for _ in range(4)], None]:
            container.mux(stream.encode(frame))
    first = np.asarray(model.vision.frames(model.vision.read("video", file))[0][0])
    assert first.shape == (32, 16, 3)
    assert first[:12].min() > 200 > 50 > first[20:].max()


def test_images_within_a_tools_data_stay_images():
    result = as_result({"before": PIXELS, "after": [Image.fromarray(PIXELS)], "moves": 2})
    assert (result.text, len(result.images)) == ('{"before": "[image 1]", "after": ["[image 2]"], "moves": 2}', 2)


def test_check_counts_a_frozen_encoder_in_the_final_model(tiny, tmp_path, monkeypatch):
    (rows := tmp_path / "rows.jsonl").write_text('{"question": "Q", "answer": "1"}\n' * 4)
    path = tiny("qwen2_5_vl")
    weights = sum(tensor.numel() for tensor in load_file(path / "model.safetensors").values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * weights - 1))
    settings = {"model.path": str(path), "model.freeze_vision": True, "data.train_files": str(rows)}
    settings |= {"data.train_batch_size": 4, "rollout.max_new_tokens": 8, "reward.function": "gsm8k"}
    with pytest.raises(UsageError, match="would fill up"):
        check("grpo", settings | {"trainer.save_freq": 0, "trainer.output_dir": str(tmp_path / "run")})
