"""Checks a run that saved its episodes, and hf_model at every step, against transformers."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rlcore.data.episode_files import read_episodes


@torch.no_grad()
def assert_sampled_by_their_versions(folder, base, staleness, tolerance=1e-4):
    """Returns the number of turns that an update interrupted."""
    steps, interrupted = len(list(folder.glob("episodes/*"))), 0
    paths = [base, *(folder / f"checkpoints/step_{step}/hf_model" for step in range(1, steps))]
    models = [AutoModelForCausalLM.from_pretrained(path) for path in paths]
    for step in range(1, steps + 1):
        for group in read_episodes(folder / f"episodes/step_{step}.parquet", step):
            for (t,) in (episode.trajectories for episode in group.episodes):
                assert step - 1 - staleness <= t.versions.min() <= t.versions.max() <= step - 1
                ids = torch.tensor(t.token_ids).long()
                for version in set(t.versions):
                    logprobs = (models[version](ids[None]).logits[0, :-1] / group.temperature).log_softmax(-1)
                    own = logprobs.gather(1, ids[1:, None])[t.trained[1:], 0][t.versions == version]
                    np.testing.assert_allclose(t.logprobs[t.versions == version], own, atol=tolerance)
                turns = np.cumsum(np.diff(np.flatnonzero(t.trained), prepend=0) > 1)
                interrupted += sum(len(set(t.versions[turns == turn])) > 1 for turn in set(turns))
    assert steps > 1
    return interrupted
