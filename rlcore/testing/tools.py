"""This suite tests a tool with calls that succeed, fail and are cancelled."""

import asyncio
import copy
import json
from typing import Any, ClassVar

from rlcore.episodes import ToolResult
from rlcore.testing.base import ContractSuite


class ToolSuite(ContractSuite):
    """Tests a tool. A subclass sets `arguments` and `expected` beside `component`."""

    kind = "tool"
    arguments: ClassVar[dict[str, Any]]  # the arguments of a call that succeeds
    expected: ClassVar[str]  # text that the result of that call contains
    function: ClassVar[str | None] = None  # the function to call, if not the first
    create_kwargs: ClassVar[dict[str, Any]] = {}

    def test_describes_its_functions_in_openais_form(self) -> None:
        """There must be at least one schema, and the schemas must be JSON with distinct names."""
        schemas = asyncio.run(self.fresh().schemas())
        assert schemas and json.loads(json.dumps(schemas)) == schemas
        assert len({schema["function"]["name"] for schema in schemas}) == len(schemas)
        for schema in schemas:
            assert schema["type"] == "function" and schema["function"]["parameters"]["type"] == "object"

    def test_serves_concurrent_episodes_on_another_event_loop(self) -> None:
        """Three episodes call it at once, after the event loop that read its schemas has ended."""
        for (result,) in self._play([self.arguments], [self.arguments], [self.arguments]):
            assert isinstance(result, ToolResult) and self.expected in result.text

    def test_outlasts_a_bad_call_a_cancelled_one_and_an_episode_without_any(self) -> None:
        """Whatever happens in other episodes, a valid call must still succeed."""
        *_, (result,) = self._play([{"no such parameter": [None]}], [None], [], [self.arguments])
        assert isinstance(result, ToolResult) and self.expected in result.text

    def _play(self, *episodes: list[Any]) -> list[list[Any]]:
        """Return each call's result or exception, by episode. None stands for a call that is cancelled."""
        tool = self.fresh()
        schemas = asyncio.run(tool.schemas())
        name = self.function or schemas[0]["function"]["name"]

        async def play(calls: list[Any]) -> list[Any]:
            state = await tool.create(**self.create_kwargs)
            results: list[Any] = []
            for arguments in calls:
                given = copy.deepcopy(self.arguments if arguments is None else arguments)
                task = asyncio.ensure_future(tool.execute(state, name, given))
                if arguments is None:
                    await asyncio.sleep(0)
                    task.cancel()
                results += await asyncio.gather(task, return_exceptions=True)
            assert isinstance(await tool.release(state), int | float | None)
            return results

        async def play_all() -> list[list[Any]]:
            try:
                return await asyncio.gather(*map(play, episodes))
            finally:
                await tool.close()

        return asyncio.run(play_all())
