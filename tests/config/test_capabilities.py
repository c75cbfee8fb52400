"""A component that breaks its contract is refused before a model loads."""

from dataclasses import dataclass

import pytest

from rlcore import UsageError
from rlcore.builtin.advantages import Grpo
from rlcore.cli import main
from rlcore.config import compose
from rlcore.contracts import KINDS, check_component
from rlcore.registry import Registry


class Manager:
    def prepare(self, prompts, extent): ...
    async def score(self, group): ...
    async def close(self): ...


def variant(base, **members):
    return dataclass(type("Mine", (base,), members))


@pytest.mark.parametrize(
    ("group", "component", "message"),
    [
        ("reward", variant(Manager, supports={"batch"}), "Did you mean batches"),
        ("reward", variant(Manager, supports={"batches"}), "lacks score_batch"),
        ("reward", variant(Manager, supports="batches"), "must be a set of names"),
        ("reward", variant(Manager, supports={"batches"}, score_batch=None), "lacks score_batch"),
        ("reward", variant(Manager, support={"batches"}, score_batch=print), "would never be called"),
        ("reward", variant(object), "lacks prepare, score, close"),
        ("advantage", variant(Grpo, needs={"group"}), "Did you mean groups"),
        ("advantage", variant(Grpo, state=lambda self: 1), "could not be resumed, because it lacks restore"),
    ],
)
def test_mistake_is_named(group, component, message):
    with pytest.raises(UsageError, match=message):
        compose("grpo", {"model.path": "absent", group: component})


def test_plain_strings_and_a_plugins_own_names_are_accepted():
    check_component("reward", variant(Manager, supports={"batches", "acme.x"}, score_batch=print)(), "mine")


def test_plugins_command_lists_every_capability_of_every_kind_that_has_a_hook(capsys):
    assert {kind for plugin in Registry().plugins for kind in plugin.components} == set(KINDS)
    assert main(["plugins", "--capabilities"]) == 0
    printed = capsys.readouterr().out
    assert all(f"supports {each.value}: {each.meaning}" in printed for k in KINDS.values() for each in k.capabilities)
