import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlcore
from rlcore.testing import tiny_model

pytestmark = pytest.mark.gpu

TERMS = {"algorithm.kl_coef": 0.1, "algorithm.entropy_coef": 0.01, "correction.importance": "sequence"}


@pytest.mark.parametrize("recipe", ["ppo", "gspo", "gmpo", "cispo", "sapo", "kl_cov", "spin", "distill"])
def test_replayed_steps_are_those_of_the_cpu(settings, tmp_path, recipe):
    stored = rlcore.run("grpo", settings | {"device": "cpu", "trainer.save_episodes": True}).output_dir
    settings |= TERMS | {"source": "replay", "source.path": stored, "algorithm.mini_batch_size": 2, "optim.eps": 1e-3}
    settings |= {"model.dtype": "float32", "engine.compile": False}
    settings |= {"teacher.path": tiny_model(tmp_path / "teacher", seed=1)} if recipe == "distill" else {}
    cpu, gpu = (
        rlcore.run(recipe, settings | {"device": d, "trainer.output_dir": tmp_path / d}).metrics
        for d in ("cpu", "cuda")
    )
    for found, expected in zip(gpu, cpu, strict=True):
        for name in {"grad_norm", "critic/grad_norm"} & set(expected):
            assert found[name] == pytest.approx(expected[name], rel=1e-3)


def test_ppo_with_a_reward_model_runs_in_bf16(settings, tmp_path):
    base, judge = settings["model.path"], tmp_path / "reward_model"
    AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(judge)
    AutoTokenizer.from_pretrained(base).save_pretrained(judge)
    del settings["reward.function"]
    settings |= {"reward": "reward_model", "reward_model.path": judge, "algorithm.mini_batch_size": 2}
    for line in rlcore.run("ppo", settings).metrics:
        assert line["reward/failed"] == 0 and line["logprob_gap/mean"] < 0.02
        assert line["grad_norm"] > 0 < line["critic/grad_norm"]
