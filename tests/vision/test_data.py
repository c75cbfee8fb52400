import base64
import io
import json

import av
import datasets
import numpy as np
import pytest
from pictures import VisionOracle, clip, picture
from PIL import Image

from rlcore import UsageError
from rlcore.config import DataConfig, ModelConfig
from rlcore.data.demonstrations import load_demonstrations
from rlcore.data.prompts import load_prompts
from rlcore.model import Model


@pytest.fixture(scope="module")
def oracle(tiny):
    return VisionOracle(tiny())


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def user(*content):
    return {"prompt": [{"role": "user", "content": [*content, {"type": "text", "text": "Which?"}]}]}


def jsonl(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return str(file)


def assert_same(oracle, prompt, parts):
    expected = oracle.prompt(parts)
    assert prompt.token_ids.tolist() == expected.token_ids.tolist()
    for found, wanted in zip(prompt.media, expected.media, strict=True):
        assert (found.start, found.length) == (wanted.start, wanted.length)
        assert np.array_equal(*(oracle.ours.vision.frames(each)[0] for each in (found, wanted)))


def test_every_form_of_an_image_gives_the_same_prompt(oracle, tmp_path):
    image, data, file = picture(0), png(picture(0)), tmp_path / "a.png"
    file.write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    values = [image, data, str(file), file.as_uri(), url, np.asarray(image), {"bytes": data, "path": None}]
    rows = [{"prompt": [{"role": "user", "content": "<image>Which?"}], "images": [value]} for value in values]
    rows += [user({"type": "image", "image": image}), user({"type": "image_url", "image_url": {"url": url}})]
    rows += [user({"type": "image"}) | {"images": [data]}, user() | {"image": data}]
    table = datasets.Dataset.from_list(rows[:1])
    table.to_parquet(parquet := str(tmp_path / "rows.parquet"))
    relative = jsonl(tmp_path / "rows.jsonl", [user({"type": "image", "path": "a.png"})])
    prompts = [
        p for files in (rows, table, parquet, relative) for p in load_prompts("train", DataConfig(files), oracle.ours)
    ]
    assert len(prompts) == len(rows) + 3
    for prompt in prompts:
        assert_same(oracle, prompt, [image, "Which?"])


def test_parquet_mixes_videos_images_and_text(oracle, tmp_path):
    rows = [
        {"question": "<video> or <image>", "images": [{"bytes": png(picture(0))}], "videos": [[*map(png, clip(1))]]},
        {"question": "Plain", "images": [], "videos": None},
    ]
    datasets.Dataset.from_list(rows).to_parquet(file := str(tmp_path / "rows.parquet"))
    mixed, plain = load_prompts("train", DataConfig(file), oracle.ours)
    assert_same(oracle, mixed, [clip(1), " or ", picture(0)])
    assert_same(oracle, plain, ["Plain"])


def test_video_file_is_sampled_at_the_set_rate(oracle, tmp_path):
    frames = clip(1, 8)
    with av.open(file := str(tmp_path / "clip.mov"), "w") as container:
        stream = container.add_stream("png", 4, width=24, height=16, pix_fmt="rgb24")  # lossless
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    (prompt,) = load_prompts("train", DataConfig([{"question": "<video>?", "videos": [{"video": file}]}]), oracle.ours)
    assert_same(oracle, prompt, [frames[::2], "?"])


def test_prompt_limit_counts_image_tokens(oracle):
    rows = [{"question": "<image>?", "images": [picture(0, side, side)]} for side in (16, 64)]
    (kept,) = load_prompts("train", DataConfig(rows, max_prompt_length=40), oracle.ours)
    assert kept.media[0].size == (1, 16, 16)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_never_cuts_an_image(tiny, oracle, side):
    rows = [{"question": "<image> and <image>?", "images": [picture(0), picture(1)], "answer": "a"}]
    counts, token = set(), oracle.model.config.image_token_id
    for limit in range(15, 56, 4):
        (cut,) = load_prompts("train", DataConfig(rows, max_prompt_length=limit, truncation=side), oracle.ours)
        assert len(cut.token_ids) <= limit
        assert (cut.token_ids == token).sum() == 12 * len(cut.media)
        assert all((cut.token_ids[each.start + 1 : each.end - 1] == token).all() for each in cut.media)
        counts.add(len(cut.media))
    assert counts == {0, 1, 2}
    (group,) = load_demonstrations(
        "train", DataConfig(rows, truncation="left"), Model.open(ModelConfig(str(tiny()), max_length=42))
    )
    (trajectory,) = group.episodes[0].trajectories
    assert (len(trajectory.media), (trajectory.token_ids == token).sum()) == (1, 12)


@pytest.mark.parametrize("load", [load_prompts, load_demonstrations])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"no image", "cannot be decoded"),
        (png(picture(0))[:200], "cannot be decoded"),
        (png(Image.new("RGB", (100, 100))), "model.max_image_pixels"),
        (png(Image.new("RGB", (900, 2))), "aspect ratio"),
        (None, "no file"),
    ],
    ids=["unknown", "cut", "oversized", "thin", "missing"],
)
def test_bad_image_is_named_by_its_row(tiny, tmp_path, load, data, cause):
    picture(0).save(tmp_path / "good.png")
    if data:
        (tmp_path / "bad.png").write_bytes(data)
    rows = [{"question": "<image>?", "images": [name], "answer": "a"} for name in ("good.png", "bad.png")]
    model = Model.open(ModelConfig(str(tiny()), max_image_pixels=5000))
    with pytest.raises(UsageError, match=rf"rows.jsonl, line 2.*{cause}"):
        load("train", DataConfig(jsonl(tmp_path / "rows.jsonl", rows)), model)
