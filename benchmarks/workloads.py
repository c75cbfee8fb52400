"""Fixed workloads that need no download: a public model's shape with random weights, and a word for each token.

Every length is exact, and a random model all but never stops early, which is the best case for padding.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple


def _shape(kind: str, vocabulary: int, hidden: int, inner: int, layers: int, heads: tuple[int, int, int]) -> dict:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": kind, "tie_word_embeddings": True, "max_position_embeddings": 8192, **sizes, **attention}


QWEN3_0_6B = _shape("qwen3", 151936, 1024, 3072, 28, (16, 8, 128))
SMOLLM2_135M = _shape("llama", 49152, 576, 1536, 30, (9, 3, 64))


class Workload(NamedTuple):
    shape: dict[str, Any]
    prompts: int  # a step
    samples: int  # a prompt
    prompt_length: int
    response_length: int


WORKLOADS = {
    "math": Workload(QWEN3_0_6B, 32, 8, 128, 512),
    "long-prompt": Workload(QWEN3_0_6B, 8, 16, 2048, 128),
    "laptop": Workload(SMOLLM2_135M, 4, 8, 64, 16),
}


def odd_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that costs nothing and differs within a group."""
    return [len([token for token in ids if token & 1]) / len(ids) for ids in completion_ids]


def write_model(shape: dict[str, Any], folder: Path) -> Path:
    import tokenizers
    import torch
    import transformers

    if not folder.exists():
        end = shape["vocab_size"] - 1
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(end + 1)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        special = {"eos_token": f"w{end}", "pad_token": f"w{end - 1}"}
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
        config = transformers.AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=end, pad_token_id=end - 1)
        transformers.set_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def write_rows(shape: dict[str, Any], lengths: list[dict[str, int]], file: Path) -> Path:
    """A row for each entry, with that many random words in each column."""
    import numpy as np

    draw = np.random.default_rng(0)

    def words(count: int) -> str:
        return "".join(f" w{token}" for token in draw.integers(shape["vocab_size"] - 2, size=count))

    file.write_text("".join(json.dumps({key: words(count) for key, count in row.items()}) + "\n" for row in lengths))
    return file
