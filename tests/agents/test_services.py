"""Tools in other processes, and verl's YAML."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from runs import free_port, wait_until
from stage import Stage, hermes, rewards

from rlcore import UsageError, testing
from rlcore.config.recipe import write_recipe
from rlcore_algos.tools.mcp import Mcp
from rlcore_algos.tools.services import Sandbox, Search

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
    assert "Not today" in str(refused) and isinstance(died, Exception)


def test_a_key_is_sent_and_never_written_and_a_busy_service_is_asked_again(service, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "plum")
    service.statuses = [503, 200, 403]
    tool = {"name": "search", "url": f"{service.url}/retrieve", "api_key_env": "SEARCH_KEY", "top_k": 1}
    played = Stage({"name": "tool", "tools": [tool]}, "qwen3")
    episode = played.play(*[hermes("search", query_list=["a", "b"])] * 2, "Done")
    assert results(episode)[0] == "Doc 1: On a\n---\nDoc 1: On b" and "status 403" in results(episode)[1]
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
