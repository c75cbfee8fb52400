"""Secrets are hidden in settings, messages and files, and ordinary text is left as it is."""

import json
import logging
import traceback
from urllib.parse import quote

import pytest
import scenarios

import rlcore
from rlcore.cli.report import report
from rlcore.config.compose import compose
from rlcore.runtime import redaction
from rlcore.runtime.console import show_logs
from rlcore.runtime.redaction import HIDDEN, hidden, scrubbed, without_known

X = HIDDEN


@pytest.fixture(autouse=True)
def no_secrets_of_other_tests(monkeypatch):
    monkeypatch.setattr(redaction, "_given", set())


def test_setting_is_hidden_by_its_name():
    names = "passwd pwd db_pass passphrase PGPASSWORD dbPassword credentials Cookie auth Authorization x-api-key"
    names += " apiKey client_secret aws_secret_access_key aws_session_token account_key sas_token private_key"
    names += " api_key_2 apiKey2 x_password_prod z_pg_pass OPENAI_API_KEY_BACKUP secret_value hf_token_old password_eu"
    settings = dict.fromkeys(names.split(), "plum")
    assert hidden("kwargs", settings) == dict.fromkeys(settings, X)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("http://me:p@ss@host/v1", f"http://{X}@host/v1"),
        ("postgres://me:pa/ss@db:5432/rows", f"postgres://{X}@db:5432/rows"),
        ("redis://:a@b/c#d?e@10.0.0.1", f"redis://{X}@10.0.0.1"),
        ("https://me@example.com:plum@host", f"https://{X}@host"),
        ("mysql://me:1234/abc@db:3306/rows", f"mysql://{X}@db:3306/rows"),
        ("http://a:80/x,http://me:plum@b", f"http://a:80/x,http://{X}@b"),
        ("https://a81Bc7d9e0F1g2h3i4J5@example.com/x.git", f"https://{X}@example.com/x.git"),
        ("https://host/v1?passwd=plum&n=2", f"https://host/v1?passwd={X}&n=2"),
        ("https://host/a?X-Amz-Signature=0123456789abcdef", f"https://host/a?X-Amz-Signature={X}"),
        ("Server=db;Uid=me;Pwd={pl;um};Encrypt=yes", f"Server=db;Uid=me;Pwd={X};Encrypt=yes"),
        ("AccountName=me;AccountKey=cGx1bQ==;Suffix=net", f"AccountName=me;AccountKey={X};Suffix=net"),
        ("host=db password='two words' user=me", f"host=db password='{X}' user=me"),
        ('{"user": "me", "passwd": "plum"}', f'{{"user": "me", "passwd": "{X}"}}'),
        ("serve --api-key plum --port 80", f"serve --api-key {X} --port 80"),
        (["serve", "--api-key", "plum", "--port", 80], ["serve", "--api-key", X, "--port", 80]),
        (["serve", "--password=plum", "--token", "pear"], ["serve", f"--password={X}", "--token", X]),
        (["env", "DB_PASSWORD=plum", "curl", "-u", "me:pear"], ["env", f"DB_PASSWORD={X}", "curl", "-u", X]),
        (["-H", "Authorization: Basic cGx1bQ=="], ["-H", f"Authorization: {X}"]),
        (["X-Api-Key: plum", "Cookie: id=1; b=2"], [f"X-Api-Key: {X}", f"Cookie: {X}"]),
        ({"headers": {"X-Team-Key": "plum", "Accept": "*/*"}}, {"headers": {"X-Team-Key": X, "Accept": "*/*"}}),
        ({"extra_headers": [["Authorization", "plum"]]}, {"extra_headers": [["Authorization", X]]}),
        ({"storage_options": {"key": "plum", "anon": False}}, {"storage_options": {"key": X, "anon": False}}),
        ({"cookies": {"id": "plum"}, "auth": ("me", "pear")}, {"cookies": {"id": X}, "auth": [X, X]}),
        ([{"name": "API_KEY", "value": "plum"}], [{"name": "API_KEY", "value": X}]),
        ({"token": "hunter2hunter2", "secret": "/9xT+base64"}, {"token": X, "secret": X}),
        ("me:pl@um@tcp(db:3306)/rows", f"me:{X}@tcp(db:3306)/rows"),
        ("me:two words@tcp(db)/rows", f"me:{X}@tcp(db)/rows"),
        ("connect me:plum@db:5432/rows", f"connect me:{X}@db:5432/rows"),
        ("me:hunter2@db", f"me:{X}@db"),
        ("curl -u me:plum host", f"curl -u me:{X} host"),
        ("curl -su 'me:two words' --proxy-user=you:pear", f"curl -su 'me:{X}' --proxy-user=you:{X}"),
        ("mysql -h db -pplum; sshpass -p pear ssh -p 22 db", f"mysql -h db -p{X}; sshpass -p {X} ssh -p 22 db"),
        ("https://hooks.slack.com/services/T0/B0/a1b2c3d4e5f6", f"https://hooks.slack.com/{X}"),
        ("https://discord.com/api/webhooks/12/a1b2c3d4e5f6", f"https://discord.com/api/webhooks/{X}"),
        ("https://host/bot123:a1b2c3d4e5f6/send", f"https://host/bot{X}"),
        ("https://host/f?code=plumplum==&t=a1b2c3d4e5f6g7h8&n=2", f"https://host/f?code={X}&t={X}&n=2"),
        ("postgres://me:two words@db/rows", f"postgres://{X}@db/rows"),
        ("postgres://me:p@ss and more@db/rows", f"postgres://{X}@db/rows"),
        ({"token_github": "a1b2c3d4", "secret_word": "plum"}, {"token_github": X, "secret_word": "plum"}),
        ({"key": "a1b2c3d4e5f6", "appkey": "a1b2c3d4e5f6g7h8"}, {"key": X, "appkey": X}),
        ({"http://me:plum@host": 1}, {f"http://{X}@host": 1}),
    ],
)
def test_secret_inside_a_setting_is_hidden(given, stored):
    assert hidden("option", given) == stored
    assert hidden("option", stored) == stored


def test_ordinary_settings_stay(tmp_path):
    texts = [
        "Write to me@example.com: it is at http://example.com:8080/ or ask you@example.com",
        "http://localhost:8000/users/@me",
        "http://judge:8000/v1/models/org@main",
        "https://example.com:8443/mail/me@example.com/inbox",
        "http://[::1]:8000/a@b",
        "hf://datasets/org/name@refs/convert/parquet",
        "abfs://container@account.dfs.core.windows.net/rows",
        "git+ssh://git@example.com:org/repo.git@main",
        '{"url":"http://host:80","to":"me@example.com"}',
        "runs/pass=second/lr=1e-5",
        "It is at http://judge:8000 and the admin is me@example.com",
        "mailto:somebody@example.com",
        "docker run -u 1000:1000 -p 80:80 image:latest@sha256:0123",
        "https://host/webhooks/list?code=US&revision=0123456789abcdef0123",
        "The secret: the bearer of a cookie needs no authorization.",
        ["--eos-token", "</s>", "--input-key", "question", "--no-auth", "--max-tokens", 512],
    ]
    settings = {"texts": texts, "eos_token": "end_of_turn_1", "token": "yes", "stop_tokens": ["a1"], "auth": "none"}
    settings |= {"first_pass": "greedy", "author": "me", "columns": ["password", "name"], "credentials": str(tmp_path)}
    settings |= {"system_prompt": 'Call login(password="abc").', "schema": {"password": {"type": "string"}}}
    settings |= {"api_key_env": "JUDGE_KEY", "use_auth": True, "headers": {"Content-Type": "application/json"}}
    settings |= {"scores": {"pass": 1.0, "fail": 0}, "password_length": 1024, "max_tokens_2": 4096, "pass_at_k": 1024}
    assert hidden("kwargs", settings) == settings
    assert without_known(json.dumps(settings)) == json.dumps(settings)


def test_known_secret_is_hidden_however_it_is_written(monkeypatch):
    password = 'pä"ss\\wo rd/1'
    monkeypatch.setenv("DATABASE_URL", "postgres://me:in@the/variable@db/rows")
    monkeypatch.setenv("JUDGE", "named-by-a-setting")
    hidden("kwargs", {"passwd": password, "pwd": "hunter2", "Authorization": "Bearer opensesame", "secret": 12345678})
    hidden("api_key_env", "JUDGE")
    written = [password, repr(password)[1:-1], json.dumps(password)[1:-1], quote(password, safe="")]
    written += ["hunter2", "opensesame", "in@the/variable", "named-by-a-setting", "12345678"]
    assert [without_known(f"Refused: {each}.") for each in written] == [f"Refused: {X}."] * len(written)
    assert without_known("hunter22 scored 0.12345678") == "hunter22 scored 0.12345678"
    assert hidden("url", "postgres://me:in@the/variable@db/rows", may_refer=True) == "${oc.env:DATABASE_URL}"


def test_long_message_is_scrubbed_to_its_end():
    text = "a=" * 5_000 + "http://a:b " * 2_000 + '"x": "' * 5_000
    assert scrubbed(f"{text} passwd=plum") == f"{text} passwd={X}"


def test_records_of_every_logger_are_scrubbed(caplog):
    password = "open" + "-sesame"
    hidden("passwd", password)
    with show_logs():
        logging.getLogger("rlcore.fsdp").warning("Tried %s", password)
        logging.getLogger("some_client").error("Failed", exc_info=ValueError(f"Wrong: {password}"))
    assert f"Tried {X}" in caplog.text
    assert f"ValueError: Wrong: {X}" in caplog.text
    assert password not in caplog.text


class OwnMessage(Exception):
    def __str__(self):
        return "Wrong: open" + "-sesame"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("open-sesame"), KeyError),
        (FileNotFoundError(2, "Missing", "http://host/open-sesame"), FileNotFoundError),
        (ValueError({"login": "open-sesame"}), ValueError),
        (OwnMessage(), rlcore.RunError),
        (ExceptionGroup("Several", [OwnMessage(), ValueError("open-sesame")]), ExceptionGroup),
    ],
)
def test_exception_and_its_causes_are_scrubbed(error, kind):
    hidden("passwd", "open-sesame")
    with pytest.raises(kind) as caught, show_logs():
        raise error from OwnMessage()
    text = "".join(traceback.format_exception(caught.value))
    assert "open-sesame" not in text
    assert text.count(X) >= 2


def test_mistake_in_the_settings_does_not_quote_a_secret(settings):
    with pytest.raises(rlcore.UsageError, match="must be a whole number") as caught:
        rlcore.run("grpo", settings | {"reward.kwargs.passwd": "open-sesame", "rollout.n": "open-sesame"})
    assert "open-sesame" not in str(caught.value)


def test_run_from_python_stores_no_secret_and_resumes_unchanged(tmp_path, caplog, capsys):
    def reward(solution_str, passwd, url, command, contact):
        assert len(solution_str) % 2, f"{passwd!r} {url} {url.split(':')[2].rpartition('@')[0]} {command}"
        return len(solution_str)

    kwargs = {"passwd": 'FIRST"\\é-SECOND', "url": "http://me:THIRD@FOURTH/FIFTH@127.0.0.1/v1"}
    kwargs |= {"command": ["serve", "--api-key", "SIXTH-1"], "contact": "http://host:8000/to/me@example.com"}
    settings = scenarios.grpo(tmp_path) | {"reward.function": reward, "reward.kwargs": kwargs}
    settings |= {"trainer.total_steps": 2, "trainer.save_episodes": True}
    rlcore.run("grpo", settings | {"trainer.stop_after_step": 1})
    assert rlcore.run("grpo", settings).model_path
    report([str(tmp_path / "run")], None, None)

    assert "AssertionError" in caplog.text
    assert "Changed since" not in caplog.text
    texts = [file.read_text(errors="replace") for file in (tmp_path / "run").rglob("*") if file.is_file()]
    everything = "".join([*texts, caplog.text, *capsys.readouterr()])
    assert [word for word in ("FIRST", "SECOND", "THIRD", "FOURTH", "FIFTH", "SIXTH") if word in everything] == []
    assert kwargs["contact"] in (tmp_path / "run/config.yaml").read_text()
    with pytest.raises(rlcore.UsageError, match=r"reward\.kwargs held a secret"):
        compose(tmp_path / "run/config.yaml", {"reward.function": reward})
