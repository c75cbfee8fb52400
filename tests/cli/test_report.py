"""The page, in Chromium."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import rlcore
from rlcore.cli import main
from rlcore.testing.runtime import tiny_run

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>@DATA@</b><!--"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    settings = tiny_run(root) | {"trainer.total_steps": 3, "data.val_files": [{"question": MARKUP}]}
    first, second = (
        rlcore.run("grpo", settings | {"optim.lr": lr, "trainer.output_dir": root / n}).output_dir
        for n, lr in (("a", 1e-3), ("b", 1e-2))
    )
    call = {"function": {"name": "zoom", "arguments": {"factor": 2}}}
    messages = [{"role": "assistant", "content": MARKUP, "tool_calls": [call]}]
    messages += [
        {"role": "tool", "content": [{"type": "image", "image": {"key": "ab12"}}, {"type": "text", "text": "Closer"}]}
    ]
    line = {
        "prompt": "Look",
        "origin": "row 1",
        "response": MARKUP,
        "reward": 9,
        "messages": messages,
        "images": ["ab12"],
    }
    (first / "images").mkdir()
    Image.fromarray(np.zeros((20, 30, 3), np.uint8)).save(first / "images/ab12.jpg")
    # As a run leaves them while it writes.
    (first / "samples/train_4.jsonl").write_text(json.dumps(line | {"prompt_images": 0}) + '\n{"step": 4, "resp')
    with (first / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": NaN}\n{"step": 5, "lo')
    return first, second


@pytest.fixture
def page(runs, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "page.html")]) == 0
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page, events = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(), []
        page.on("pageerror", events.append)
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        yield page
        assert events == []


def test_curves_times_and_differing_settings_stand_side_by_side(page):
    reward = page.locator(".chart").first
    assert reward.locator("h3").inner_text() == "reward/mean"
    assert [len(line.get_attribute("points").split()) for line in reward.locator("polyline").all()] == [3, 3]
    page.fill("#metric", "time/")
    assert "time/sync" in page.locator(".chart h3").all_inner_texts()
    assert page.locator("#phases .bar").count() == 2
    assert "optim.lr\t0.001\t0.01" in page.inner_text("#keys > table")


def test_episodes_are_found_by_step_prompt_and_reward(page):
    page.select_option("#step", "train 2")
    assert page.locator(".episode").count() == 24
    page.select_option("#step", "")
    page.fill("#search", "onerror")
    assert page.locator(".episode").count() == 5
    page.fill("#least", "2")
    page.reload()
    assert page.locator(".episode").count() == 1


def test_turns_calls_and_images_show_and_text_stays_text(page):
    page.click(".episode summary")
    assert page.locator(".turn pre").all_inner_texts() == [MARKUP, 'calls zoom with {"factor":2}', "Closer"]
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)") == [30]
    assert page.locator("b").count() == 0
    assert page.title() == "a, b · rlcore"


def test_folder_of_runs_gets_their_names(runs, capsys):
    assert main(["report", str(runs[0].parent)]) == 2
    assert f"Did you mean {runs[0]} {runs[1]}?" in capsys.readouterr().err
