"""Uploads a model's folder to the Hugging Face hub."""

import os
from pathlib import Path

from rlcore.errors import RunError


def push(folder: Path, repository: str, private: bool) -> str:
    """Returns the repository's address."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    def failure(cause: str) -> RunError:
        return RunError(
            f"The upload to {repository} failed: {cause}\nThe model is in {folder}, for `hf upload` to take."
        )

    if not hub.get_token():
        raise failure("there is no token. Run `hf auth login`, or set HF_TOKEN.")
    api = hub.HfApi()
    try:
        address = api.create_repo(repository, private=private, exist_ok=True)
        if private and not api.repo_info(address.repo_id).private:
            raise failure("it exists and is public. Make it private, or choose another name.")
        api.upload_folder(repo_id=address.repo_id, folder_path=folder, ignore_patterns="README.md")  # the base's card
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
    except Exception as error:  # the HTTP library's, which differs between the hub's releases
        raise failure(f"{api.endpoint} cannot be reached. Check the network ({error!r}).") from error
    return str(address)
