"""Uploads a model's folder to the Hugging Face hub."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlcore.errors import RunError

# transformers and peft would load these files beside, or in place of, a newer model's files.
_LOADED_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)


def push(folder: Path, repository: str, private: bool) -> str:
    """Upload the folder in one commit, and return the repository's address.

    Without `private`, a new repository gets its owner's default visibility.
    """
    import huggingface_hub as hub

    def failure(cause: str) -> RunError:
        return RunError(
            f"The upload to {repository} failed: {cause}\nThe model is in {folder}, for `hf upload` to take."
        )

    if not hub.get_token():
        raise failure("there is no token. Run `hf auth login`, or set HF_TOKEN.")
    api = hub.HfApi()
    try:
        address = api.create_repo(repository, private=private or None, exist_ok=True)
        if private and not api.repo_info(address.repo_id).private:
            raise failure("it exists and is public. Make it private, or choose another name.")
        # upload_folder may make several commits, between which the repository would hold parts of two models.
        operations = _operations(folder, address.repo_id, api.list_repo_files(address.repo_id))
        api.create_commit(address.repo_id, operations, commit_message="Upload the model")
    except RunError:
        raise
    except hub.errors.HfHubHTTPError as error:
        causes = {
            401: "the hub does not accept the token. Run `hf auth login` again.",
            403: "the token has no permission to write there. Use one that has, or another name.",
        }
        raise failure(causes.get(error.response.status_code, str(error))) from error
    except ValueError as error:
        raise failure(str(error)) from error
    except Exception as error:  # the hub's releases use different HTTP libraries, each with its own errors
        raise failure(f"{api.endpoint} cannot be reached. Check the network ({error!r}).") from error
    return str(address)


def _operations(folder: Path, repository: str, present: list[str]) -> list[Any]:
    """Return operations that add the folder's files and delete the leftover files of an earlier model."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files.pop("README.md", None)  # the base model's card
    stale = [name for name in present if name not in files and _is_loaded(name)]
    if adapter := files.get("adapter_config.json"):
        base = json.loads(adapter.read_bytes()).get("base_model_name_or_path") or ""
        if base.lower() == repository.lower():  # the adapter needs the model that is there
            stale = [name for name in stale if name.startswith("adapter_")]
    return [*map(CommitOperationDelete, stale), *(CommitOperationAdd(name, path) for name, path in files.items())]


def _is_loaded(name: str) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in _LOADED_FILES)
