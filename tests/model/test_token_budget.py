import pytest

from rlcore.model.memory import token_budget


@pytest.mark.parametrize(
    ("room", "by_default", "in_eighths"),
    [(-5, 256, 256), (4100, 4096, 4096), (8000, 4096, 7680), (10**6, 16384, 16384)],
)
def test_budget_is_a_power_of_two_unless_the_engine_asks_for_finer_steps(room, by_default, in_eighths):
    free = room * 1000 / 0.6
    assert token_budget(free, 1000, is_cpu=False) == by_default
    assert token_budget(free, 1000, is_cpu=False, steps=8) == in_eighths
