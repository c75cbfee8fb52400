"""Tools in other processes, and verl's YAML."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from runs import free_port, wait_until
from stage import Stage, hermes, rewards

from rlcore import RunError, UsageError, testing
from rlcore.config.recipe import write_recipe
from rlcore.errors import Outage
from rlcore_algos.tools import FunctionTool, health
from rlcore_algos.tools.mcp import Mcp
from rlcore_algos.tools.services import Sandbox, Search
from rlcore_algos.tools.toolbox import Toolbox

MCP = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((body, self.headers["Authorization"]))
        if self.path == "/retrieve":
            hits = [[{"document": {"contents": f"On {query}"}, "score": 1}] * body["topk"] for query in body["queries"]]
            answer = {"result": hits}
        else:
            answer = {"status": "Success", "compile_result": None, "run_result": {"stdout": "4\n", "stderr": ""}}
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def mcp_url():
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process = subprocess.Popen([*MCP, str(port := free_port())])
    try:
        wait_until(listens, 60)
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        process.kill()
        process.wait()


class TestSearch(testing.ToolSuite):
    arguments, expected = {"query_list": ["owls"]}, "Doc 3: On owls"

    @pytest.fixture(autouse=True)
    def make(self, service):
        self.component = Search(f"{service.url}/retrieve")


class TestSandbox(testing.ToolSuite):
    arguments, expected = {"code": "print(2 + 2)"}, "4"

    @pytest.fixture(autouse=True)
    def make(self, service):
        self.component = Sandbox(f"{service.url}/run_code")


class TestMcp(testing.ToolSuite):
    arguments, expected = {"a": 20, "b": 22}, "42"

    @pytest.fixture(autouse=True)
    def make(self, mcp_url):
        self.component = Mcp(url=mcp_url)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_mcp_on_stdio_gets_only_the_named_variables_and_is_started_again(monkeypatch):
    monkeypatch.setenv("GIVEN", "plum")
    monkeypatch.setenv("WITHHELD", "pear")
    tool = Mcp(MCP, env=["GIVEN"], functions=["act"])

    async def act():
        found = []
        for how in ("GIVEN", "WITHHELD", "draw", "refuse", "die", "GIVEN"):
            found += await asyncio.gather(tool.execute(None, "act", {"how": how}), return_exceptions=True)
        await tool.close()
        return found

    given, withheld, drawn, refused, died, again = asyncio.run(act())
    assert (given.text, withheld.text, drawn.images, again.text) == ("plum", "unset", [b"pixels"], "plum")
    assert "Not today" in str(refused) and isinstance(died, Outage)


class Gateway(BaseHTTPRequestHandler):
    """Stands before the real server, and makes it one of those that have sessions."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        method, session = json.loads(body).get("method"), self.headers["Mcp-Session-Id"]
        if method == "server/discover":
            return self.answer(400, b"")
        if self.server.status:
            return self.answer(self.server.status, b"")
        if session and session not in self.server.sessions:
            return self.answer(*self.server.refusal)
        self.server.methods.append(method)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.server.target, body, headers)) as reply:
            self.server.sessions.add(reply.headers["Mcp-Session-Id"])
            self.answer(reply.status, reply.read(), reply.headers)

    def do_GET(self):
        self.answer(405, b"")

    do_DELETE = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name in ("Content-Type", "Mcp-Session-Id"):
            if name in headers:
                self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(mcp_url):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.target, server.sessions, server.methods, server.status = mcp_url, set(), [], None
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run_with(tool, work):
    async def closing():
        try:
            return await work()
        finally:
            await tool.close()

    return asyncio.run(closing())


@pytest.mark.parametrize("refusal", [(404, b""), (400, b"Bad Request: No valid session ID provided")])
def test_mcp_server_that_forgets_its_session_runs_each_call_once_on_a_new_one(gateway, refusal):
    gateway.refusal = refusal
    tool = Mcp(url=gateway.url)

    async def add():
        found = []
        for _ in range(2):
            found += await asyncio.gather(*(tool.execute(None, "add", {"a": a, "b": 1}) for a in range(3)))
            gateway.sessions.clear()
        return found

    assert [each.text for each in run_with(tool, add)] == ["1", "2", "3"] * 2
    assert (gateway.methods.count("initialize"), gateway.methods.count("tools/call")) == (2, 6)


def test_mcp_server_that_is_down_is_an_outage_until_it_is_back(gateway):
    tool = Mcp(url=gateway.url, retries=0)

    async def add():
        found = []
        for gateway.status in (None, 503, 503, None):
            found += await asyncio.gather(tool.execute(None, "add", {"a": 1, "b": 1}), return_exceptions=True)
        return found

    first, *down, back = run_with(tool, add)
    assert (first.text, back.text) == ("2", "2")
    assert all(isinstance(each, Outage) for each in down)


def test_every_kind_of_mcp_content_reaches_the_model_once(gateway):
    tool = Mcp(url=gateway.url)
    report, count = run_with(tool, lambda: asyncio.gather(*(tool.execute(None, n, {}) for n in ("report", "count"))))
    texts = ["Two rows.", "a,b", "[file:///a, application/zip]", "A note.", "[file:///c, More]", '{"rows": [1, 2]}']
    assert report.text.splitlines() == texts
    assert report.images == [b"pixels" * 200_000]
    assert count.text == "1\n2"


def call_often(tool, name, calls, timeout_s=10):
    """Each call's text, or the class of what it raised."""
    box = Toolbox([tool], timeout_s)

    async def outcomes():
        found = []
        for arguments in calls:
            try:
                async with box.opened({}, print) as session:
                    found.append((await session.execute(name, arguments)).text)
            except (Outage, RunError) as error:
                found.append(type(error))
        return found

    return run_with(box, outcomes)


def test_outage_is_not_shown_to_the_model_and_one_that_lasts_stops_the_run(service, monkeypatch):
    monkeypatch.setattr(health, "UNANSWERED_CALLS", 3)
    tool = Search(f"{service.url}/retrieve", top_k=1, retries=0)
    service.statuses = [503] * 4
    assert call_often(tool, "search", [{"query_list": ["a"]}] * 4) == [Outage] * 4  # it has not lasted long enough
    monkeypatch.setattr(health, "UNANSWERED_S", 0)
    tool = Search(f"{service.url}/retrieve", top_k=1, retries=0)
    service.statuses = [503, 401, 200, 503, 429, 503]
    found = call_often(tool, "search", [{"query_list": ["a"]}] * 6)
    assert found == [Outage, Outage, "Doc 1: On a", Outage, Outage, RunError]


def test_users_tool_that_gives_only_connection_errors_stops_the_run(monkeypatch):
    monkeypatch.setattr(health, "UNANSWERED_CALLS", 3)
    monkeypatch.setattr(health, "UNANSWERED_S", 0)
    port = free_port()

    def fetch(key: str) -> str:
        try:
            socket.create_connection({"down": ("127.0.0.1", port)}[key])
        except OSError as error:
            raise urllib.error.URLError(error) from error

    found = call_often(FunctionTool(fetch), "fetch", [{"key": "odd"}] * 4 + [{"key": "down"}] * 3)
    assert all("raised KeyError" in each for each in found[:4])
    assert ["raised URLError" in each for each in found[4:6]] == [True, True]
    assert found[6] is RunError


def test_async_tool_that_blocks_runs_out_of_time():
    async def wait(seconds: int) -> str:
        time.sleep(seconds)
        return "Done"

    found = call_often(FunctionTool(wait), "wait", [{"seconds": 60}, {"seconds": 0}], timeout_s=0.3)
    assert found == ["Error: wait gave no result within 0.3 seconds.", "Done"]


def test_misspelt_name_in_tools_kwargs_is_refused():
    box = Toolbox([Search("http://127.0.0.1:1")], 10)
    with pytest.raises(ValueError, match="Did you mean search"):
        box.kwargs_of({"tools_kwargs": {"serach": {"create_kwargs": {}}}})
    assert box.kwargs_of({"tools_kwargs": {"grade": {}}}) == {"grade": {}}


def test_a_key_is_sent_and_never_written_and_a_busy_service_is_asked_again(service, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "plum")
    service.statuses = [503, 200, 422]
    tool = {"name": "search", "url": f"{service.url}/retrieve", "api_key_env": "SEARCH_KEY", "top_k": 1}
    played = Stage({"name": "tool", "tools": [tool]}, "qwen3")
    episode = played.play(*[hermes("search", query_list=["a", "b"])] * 2, "Done")
    assert results(episode)[0] == "Doc 1: On a\n---\nDoc 1: On b" and "status 422" in results(episode)[1]
    assert [key for _, key in service.seen] == ["Bearer plum"] * 3 and "plum" not in write_recipe(played.config, {})


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({"name": "search", "url": "http://127.0.0.1:1/?key=plum"}, "with no key in it"),
        ({"name": "sandbox", "url": "http://127.0.0.1:1", "api_key_env": "sk-plum"}, "name of an environment variable"),
        ({"name": "mcp", "command": MCP, "env": ["NEVER_SET"]}, "is empty"),
        ({"name": "mcp", "command": ["/no/such/program"]}, "lists no tools"),
        ({"name": "mcp"}, "either command or url"),
    ],
)
def test_bad_settings_are_refused(tool, message):
    with pytest.raises(UsageError, match=message) as raised:
        Stage({"name": "tool", "tools": [tool]})
    assert "plum" not in str(raised.value)


def schema(name, parameter, kind):
    parameters = {"type": "object", "properties": {parameter: {"type": kind}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": "From the file.", "parameters": parameters}}


def test_verls_yaml_loads(service, mcp_url, tmp_path, monkeypatch):
    (tmp_path / "graders.py").write_text("""
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Grader(BaseTool):
    async def create(self, instance_id=None, **kwargs):
        return kwargs["create_kwargs"]["ground_truth"], ToolResponse()

    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=self.config["word"]), float(parameters["answer"] == instance_id), {}
""")
    monkeypatch.syspath_prepend(tmp_path)
    (servers := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": {"url": mcp_url}}}))
    search = {"type": "native", "retrieval_service_url": f"{service.url}/retrieve", "topk": 1, "rate_limit": 2}
    sandbox = {"type": "native", "sandbox_fusion_url": f"{service.url}/run_code", "default_timeout": 30}
    entries = [
        ("verl.tools.search_tool.SearchTool", search, schema("wiki", "query_list", "array")),
        ("verl.tools.sandbox_fusion_tools.SandboxFusionTool", sandbox, schema("run", "code", "string")),
        ("graders.Grader", {"type": "native", "word": "Noted"}, schema("grade", "answer", "string")),
    ]
    tools = [dict(zip(("class_name", "config", "tool_schema"), entry, strict=True)) for entry in entries]
    mcp = {"mcp_servers_config_path": str(servers), "tool_selected_list": ["add"]}
    tools.append({"class_name": "verl.tools.mcp_base_tool.MCPBaseTool", "config": {"type": "mcp"}, "mcp": mcp})
    (file := tmp_path / "tools.yaml").write_text(yaml.dump({"tools": tools}))
    kwargs = {"grade": {"create_kwargs": {"ground_truth": "7"}}}
    row = {"agent_name": "tool_agent", "extra_info": {"tools_kwargs": kwargs}}
    played = Stage({"name": "tool", "tool_config_path": str(file)}, "qwen3", row)
    calls = [hermes("wiki", query_list=["a"]), hermes("run", code="2"), hermes("grade", answer="7")]
    episode = played.play("".join(calls) + hermes("add", a=1, b=2), "Done")
    assert results(episode) == ["Doc 1: On a", "4\n", "Noted", "3"] and rewards(episode)[0][1] == 1
    assert played.prompts[0].tools[:3] == [entry[2] for entry in entries] and len(played.prompts[0].tools) == 4
    assert next(body for body, _ in service.seen if "code" in body)["run_timeout"] == 30
    file.write_text("tools: [{config: {}}]")
    with pytest.raises(UsageError, match=r"tools\.yaml cannot be used.*class_name"):
        Stage({"name": "tool", "tool_config_path": str(file)})
