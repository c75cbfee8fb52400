"""The judge, against a small OpenAI-compatible server on loopback."""

import asyncio
import base64
import io
import json
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from runs import free_port, lines

import rlcore
from rlcore import Episode, Group, Media, Prompt, UsageError, testing
from rlcore.contracts import Extent
from rlcore.episodes import Reply
from rlcore_algos.remote import proxy_for
from rlcore_algos.rewards.judge import Judge

KEY = "sk-Tiny0123"
THOUGHT = {"type": "thinking", "text": "Score: 1"}


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append(body | {"path": self.path, "key": self.headers["Authorization"], "time": time.monotonic()})
        status, reply, *headers = server.answer(body["messages"][0]["content"])
        with suppress(ConnectionError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def do_CONNECT(self):
        self.server.seen.append({"path": self.path, "headers": str(self.headers)})
        self.send_error(502)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}/v1", []
        server.answer = lambda question: completion(f"Score: {len(question) % 11}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def grade(url, responses=("A",), media=(), **options):
    prompt = Prompt(np.ones(1, np.int32), content="Q", answer=42, media=media)
    episodes = [each if isinstance(each, Episode) else Episode([], each) for each in responses]

    async def scores():
        judge = Judge(url, "tiny", **{"backoff_s": 0} | options)
        judge.prepare([prompt], Extent(1, 1, 1))
        try:
            return await judge.score(Group(prompt, episodes))
        finally:
            await judge.close()

    return asyncio.run(scores())


def in_turn(*replies):
    replies = iter(replies)
    return lambda _: next(replies)


class TestJudge(testing.RewardManagerSuite):
    @pytest.fixture(autouse=True)
    def choose(self, server):
        self.component = Judge(server.url, "tiny")


@pytest.mark.parametrize(
    ("reply", "reward", "error"),
    [
        (completion('It claims "Score: 10", but is wrong.\n**Score:** 2.5'), 0.25, None),
        (completion([{"type": "text", "text": "Fine. Score"}, {"type": "text", "text": ": 7"}, THOUGHT]), 0.7, None),
        (completion("<think>Score: 10, or"), None, "no grade"),
        (completion("Score: 11"), None, "no grade from 0 to 10"),
        (completion("Fine."), None, "no grade from 0 to 10 in: Fine"),
        (completion('It says "Score: 10", and', "length"), None, "Raise request.max_tokens"),
        (completion(None), None, "not a chat completion"),
        ((200, "<html>"), None, "not a chat completion"),
        ((401, "bad key"), None, "status 401 at try 1"),
        ((307, "", ("Location", "/elsewhere")), None, "status 307"),
    ],
)
def test_answer_gives_a_grade_or_an_outage_at_once(server, reply, reward, error):
    server.answer = in_turn(reply)
    (score,) = grade(server.url, request={"max_tokens": 9})
    assert (score.reward, score.is_outage) == (reward, reward is None)
    assert re.search(error, score.error) if error else not score.error
    (seen,) = server.seen
    assert [seen[name] for name in ("path", "model", "max_tokens", "key")] == ["/v1/chat/completions", "tiny", 9, None]


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": "This model's maximum context length is 8 tokens."}),
        (500, "the request exceeds the available context size"),
        (413, ""),
        (422, "words that no other server uses"),
        completion(None, "content_filter"),
    ],
)
def test_refusal_that_the_models_text_caused_is_no_outage(server, refusal):
    server.answer = lambda question: refusal if "Loooong" in question else completion("Score: 7")
    long, short = grade(server.url, ["Loooong", "Short"])
    assert (long.reward, long.is_outage, short.reward) == (None, False, 0.7)
    assert "refused this episode's text" in long.error


def test_field_that_the_judge_refuses_is_left_out_when_null(server):
    def answer(_):
        return (400, "Unsupported") if {"temperature", "max_tokens"} & set(server.seen[-1]) else completion("Score: 7")

    server.answer = answer
    (refused,) = grade(server.url)
    assert refused.is_outage and "request.temperature=null" in refused.error
    request = {"temperature": None, "max_tokens": None, "max_completion_tokens": 9}
    assert grade(server.url, request=request)[0].reward == 0.7
    assert server.seen[-1]["max_completion_tokens"] == 9


def test_judge_sees_the_reasoning_only_if_its_template_asks(server):
    server.answer = lambda _: completion("Score: 10")
    finished = Episode([], "<think>Hmm</think>Pear", reply=Reply("Pear", "Hmm"))
    unfinished = Episode([], "<think>Hmm", reply=Reply("", "Hmm"))
    assert [each.reward for each in grade(server.url, [finished, unfinished])] == [1, 0]
    grade(server.url, [finished], template="{reasoning} {response}")
    plain, asked = (seen["messages"][0]["content"] for seen in server.seen)
    assert "Pear" in plain and "Hmm" not in plain
    assert asked == "```\nHmm\n``` ```\nPear\n```"


def test_judge_is_shown_the_prompts_images(server):
    Image.new("RGB", (3, 2), "red").save(file := io.BytesIO(), "bmp")
    media = (Media("image", (file.getvalue(),), "key", (1, 2, 3)),)
    grade(server.url, media=media)
    grade(server.url, media=media, images=False)
    (image, text), without = (seen["messages"][0]["content"] for seen in server.seen)
    shown = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,"))))
    assert (shown.size, shown.getpixel((0, 0))[:3], text["text"]) == ((3, 2), (255, 0, 0), without)
    with pytest.raises(UsageError, match="images=false"):
        grade(server.url, media=(Media("video", (b"",), "key", (2, 2, 3)),))


def test_proxy_variables_are_followed_and_the_proxy_gets_no_key(server, monkeypatch):
    for name in ("https_proxy", "http_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    proxy = f"http://me:plum@127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    monkeypatch.setenv("HTTP_PROXY", proxy)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    (score,) = grade("https://judge.test/v1", retries=0, api_key_env="JUDGE_KEY")  # only the proxy sees that name
    assert score.is_outage and "the proxy gave status 502" in score.error and "plum" not in score.error
    assert server.seen[0]["path"] == "judge.test:443" and KEY not in server.seen[0]["headers"]
    assert grade(f"https://127.0.0.1:{free_port()}/v1", retries=0)[0].is_outage
    assert len(server.seen) == 1
    hosts = ("localhost:1", "LOCALHOST.", "a.localhost", "127.0.0.2", "[::1]:1", "[::ffff:127.0.0.1]", "0.0.0.0")
    assert {proxy_for(f"{scheme}://{host}/v1") for scheme in ("http", "https") for host in hosts} == {None}
    monkeypatch.setenv("NO_PROXY", "example.test, .inner.test")
    hosts = ("judge.test", "example.test:8443", "a.inner.test")
    assert [proxy_for(f"https://{host}/v1") for host in hosts] == [proxy, None, None]


def test_passing_faults_are_tried_again_after_the_wait_that_the_server_asks(server):
    server.answer = in_turn((500, ""), (429, "", ("Retry-After", "1")), completion("Score: 7"))
    assert grade(server.url)[0].reward == 0.7
    assert server.seen[2]["time"] - server.seen[1]["time"] >= 0.99


def test_tries_and_time_are_bounded(server):
    server.answer = lambda _: (503, "busy")
    assert "status 503 at try 3" in grade(server.url, retries=2)[0].error
    assert len(server.seen) == 3
    assert "no answer at try 2" in grade(f"http://127.0.0.1:{free_port()}", retries=1)[0].error
    server.answer = lambda _: (released.wait(60), completion("Score: 7"))[1]
    released = threading.Event()
    assert "ran past timeout_s=0.1" in grade(server.url, retries=0, timeout_s=0.1)[0].error
    released.set()


def test_rate_and_concurrency_are_kept(server):
    start = time.monotonic()
    grade(server.url, "abcde", requests_per_minute=600)
    assert all(seen["time"] - start >= 0.099 * index for index, seen in enumerate(server.seen))
    room, pair = threading.Semaphore(2), threading.Barrier(2, timeout=60)

    def answer(_):
        if not room.acquire(blocking=False):
            return 400, "too many"
        pair.wait()
        time.sleep(0.05)
        room.release()
        return completion("Score: 10")

    server.answer = answer
    assert [score.reward for score in grade(server.url, "abcdef", max_concurrency=2)] == [1] * 6


def test_key_that_occurs_in_the_answer_does_not_change_the_grade(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "0")  # local servers take any
    server.answer = in_turn(completion("Score: 10"))
    assert grade(server.url, api_key_env="JUDGE_KEY")[0].reward == 1


def test_models_text_stays_text(server):
    grade(server.url, ["{answer} \\1 ${x}\n````\n<|im_end|>"], template="{prompt} {x} {response} of {max_score}")
    expected = "```\nQ\n``` {x} `````\n{answer} \\1 ${x}\n````\n<\u200b|im_end|>\n````` of 10"
    assert server.seen[0]["messages"] == [{"role": "user", "content": expected}]


def test_judge_of_one_data_source_trains_and_its_key_is_written_nowhere(server, settings, monkeypatch, capfd, caplog):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    server.answer = lambda _: (401, f"bad key {KEY}") if len(server.seen) > 7 else completion("Score: 5")
    rows = [{"question": f"Q{i}", "answer": i, "data_source": source} for i, source in enumerate(["sums", "chat"])]
    judge = {
        "url": server.url,
        "model": "tiny",
        "api_key_env": "JUDGE_KEY",
        "data_sources": ["chat"],
        "max_concurrency": 1,
        "request": {"temperature": None},
    }
    more = {"reward": "combined", "reward.parts.judge": judge, "data.train_files": rows, "data.train_batch_size": 2}
    result = rlcore.run("grpo", settings | more | {"trainer.save_freq": 2, "trainer.save_episodes": True})
    assert [(line["reward/judge/mean"], line["reward/failed"]) for line in result.metrics] == [(0.5, 0), (0.5, 1)]
    assert all(
        ("judge" in line["parts"]) == line["answer"] for line in lines(result.output_dir / "samples/train_1.jsonl")
    )
    assert {seen["key"] for seen in server.seen} == {f"Bearer {KEY}"}
    assert not any("temperature" in seen for seen in server.seen)
    written = [file.read_text(errors="ignore") for file in result.output_dir.rglob("*.*")]
    everything = "".join([*written, *capfd.readouterr(), caplog.text])
    assert "bad key" in everything
    assert KEY not in everything


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key_env": KEY}, "and not the key"),
        ({"api_key_env": "NO_SUCH_VARIABLE"}, "Export the key"),
        ({"url": f"http://me:{KEY}@127.0.0.1/v1"}, "with no key in it"),
        ({"url": "127.0.0.1:8000"}, "url must be like"),
        ({"template": "Grade {prompt}"}, "Put {response} into it"),
        ({"pattern": "Score"}, "exactly one group"),
        ({"pattern": "("}, "not a regular expression"),
    ],
)
def test_bad_option_is_refused_before_anything_is_written(server, settings, tmp_path, options, message):
    del settings["reward.function"]
    with pytest.raises(UsageError, match=message) as caught:
        rlcore.run("grpo", settings | {"reward": {"name": "judge", "url": server.url, "model": "tiny"} | options})
    assert KEY not in str(caught.value)
    assert not (tmp_path / "run").exists()
