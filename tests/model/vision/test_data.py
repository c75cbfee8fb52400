import base64
import http.server
import io
import json
import threading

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
from rlcore.data.splits import without_overlap
from rlcore.model import Model
from rlcore_fsdp.recipes import pictures as shapes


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


def image_column(values, form):
    """A `datasets` set whose column has the Image feature, by itself or within another."""
    feature, cell = {
        "image": (datasets.Image(), lambda value: value),
        "images": (datasets.List(datasets.Image()), lambda value: [value]),
    }[form]
    features = datasets.Features({"question": datasets.Value("string"), form: feature})
    return datasets.Dataset.from_list([{"question": "<image>Which?", form: cell(v)} for v in values], features)


@pytest.mark.parametrize("form", ["image", "images"])
def test_image_column_is_read_undecoded(oracle, tmp_path, form):
    stored = {"bytes": png(picture(0)), "path": None}
    table = image_column([stored], form)
    table.save_to_disk(tmp_path)
    for files in (table, table.to_iterable_dataset(), str(tmp_path)):
        (prompt,) = load_prompts("train", DataConfig(files), oracle.ours)
        assert_same(oracle, prompt, [picture(0), "Which?"])
        assert prompt.row[form] == (stored if form == "image" else [{"bytes": stored["bytes"]}])
    assert "PngImageFile" in repr(table[0][form])  # the user's own set still decodes


@pytest.mark.parametrize("form", ["image", "images"])
def test_address_in_an_image_column_is_not_fetched(oracle, form):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        table = image_column([f"http://127.0.0.1:{server.server_port}/a.png"], form)
        try:
            for files in (table, table.to_iterable_dataset()):
                with pytest.raises(UsageError, match=r"row 1: .*a.png is an address, and none is fetched"):
                    load_prompts("train", DataConfig(files), oracle.ours)
        finally:
            server.shutdown()
    assert requests == []


def test_image_folder_gives_its_images_with_their_metadata(oracle, tmp_path):
    (tmp_path / "train").mkdir()
    picture(0).save(tmp_path / "train/a.png")
    jsonl(tmp_path / "train/metadata.jsonl", [{"file_name": "a.png", "question": "<image>Which?"}])
    (prompt,) = load_prompts("train", DataConfig(str(tmp_path)), oracle.ours)
    assert_same(oracle, prompt, [picture(0), "Which?"])


def test_rows_overlap_only_with_the_same_image(oracle):
    rows = [{"question": "<image>Which?", "images": [picture(seed)], "answer": "a"} for seed in range(3)]
    data = DataConfig(rows[:2], rows[1:], val_overlap="drop")
    for load in (load_prompts, load_demonstrations):
        train, val = (load(split, data, oracle.ours) for split in ("train", "val"))
        (kept,) = without_overlap(train, val, data)
        assert kept is train[0]


def test_pictures_recipe_validates_on_other_images():
    assert len({row["image"] for row in shapes.train() + shapes.validation()}) == 460


@pytest.mark.parametrize(
    ("asked", "size"),
    [
        ({"max_pixels": 512}, (32, 16)),
        ({"max_pixels": 10**6}, (64, 32)),
        ({"min_pixels": 8192}, (128, 64)),
        ({"resized_width": 24, "resized_height": 40}, (24, 40)),
    ],
)
def test_image_has_the_size_that_its_row_asks_for(oracle, asked, size):
    image = picture(0).resize((64, 32))
    rows = [user({"type": "image", "image": image} | asked), user() | {"images": [{"image": image} | asked]}]
    for prompt in load_prompts("train", DataConfig(rows), oracle.ours):
        assert_same(oracle, prompt, [image.resize(size), "Which?"])


def test_video_with_its_own_rate_and_frames_given_as_videos_are_refused(oracle, tmp_path):
    def load(*videos):
        return load_prompts("train", DataConfig([user() | {"videos": list(videos)}]), oracle.ours)

    rate = oracle.ours.vision.settings.video_fps
    assert_same(oracle, load({"video": clip(1), "fps": rate})[0], [clip(1), "Which?"])
    with pytest.raises(UsageError, match=r"row 1: a video has its own fps=7.* model.video_fps"):
        load({"video": clip(1), "fps": 7})
    picture(0).save(tmp_path / "a.jpg")
    for frame in (png(picture(0)), str(tmp_path / "a.jpg")):
        with pytest.raises(UsageError, match=r"row 1: .* is a still image. Give a video's frames as one list"):
            load(frame, frame)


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
