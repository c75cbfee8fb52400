"""Every component passes the suite of its contract. The judge's is with its server."""

import pytest

import rlcore_algos
from rlcore import testing
from rlcore.registry.targets import load_target
from rlcore.rewards.batch import BatchRewards
from rlcore_algos.rewards.combined import Combined


def each_of(components, options):
    @pytest.fixture(autouse=True, params=components, ids=lambda component: component.name)
    def choose(self, request):
        self.component = load_target(request.param.target)(**options.get(request.param.name, {}))

    return choose


class TestLosses(testing.LossSuite):
    # With a share above 0, these two choose tokens by micro-batch.
    choose = each_of(rlcore_algos.rlcore_losses(), {"clip_cov": {"share": 0}, "kl_cov": {"share": 0}})


class TestAdvantages(testing.AdvantageSuite):
    choose = each_of(rlcore_algos.rlcore_advantages(), {"gdpo": {"parts": ["whole"]}})


class TestBatch(testing.RewardManagerSuite):
    component = BatchRewards("exact", workers=0)


class TestCombined(testing.RewardManagerSuite):
    component = Combined(
        "exact", workers=0, parts={"batch": {"name": "batch", "function": "exact", "workers": 0}}, overlong_limit=9
    )
