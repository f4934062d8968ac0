"""This module talks to Hugging Face's hub, and only where its cache on this machine has no answer.

The client's errors can quote a token or a signed URL, so neither their text nor their traceback is passed on.
"""

from __future__ import annotations

import re
import threading
from concurrent.futures import Future, TimeoutError
from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from converters.families.saved_folder import CONFIG
from converters.frontends.extras import require_extra

require_extra("transformers", "huggingface_hub")

import huggingface_hub
from huggingface_hub import constants, utils

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SECONDS_IF_CACHED, _SECONDS = 3, 30
"""How long the hub may take to name a commit."""


def split_name(name: str) -> tuple[str, str]:
    """`hf:REPO@REVISION` as its last two parts."""
    model, _, revision = name.partition(":")[2].partition("@")
    return model, revision or "main"


def commit_of(repo: str, revision: str, refresh: bool = False, file: str = CONFIG) -> str:
    """If the hub gives no answer, the cache's last one stands, unless `refresh` asks for the hub's."""
    if _COMMIT.fullmatch(revision):
        return revision
    try:
        utils.validate_repo_id(repo)
    except ValueError:
        raise EngineryError(f"'{repo}' cannot be a repo's name.", "Write hf:OWNER/NAME.") from None
    if any(part in ("", ".", "..") for part in revision.split("/")):
        raise EngineryError(f"'{revision}' cannot be a revision.", "Name a branch, a tag or a commit.")
    ref = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs", revision)
    cached = ref.read_text().strip() if ref.is_file() and not refresh else None
    try:
        commit = _ask(repo, revision, file, _SECONDS_IF_CACHED if cached else _SECONDS)
    except Exception as error:
        if cached and _status(error) != 404:
            return cached
        raise _explained(error, repo, revision) from None
    try:  # as the hub's client does for a download by branch, so that both work offline afterwards
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)
    except OSError:
        pass  # a cache may be read-only
    return commit


def cached_file(repo: str, commit: str, name: str) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit)
    return Path(found) if isinstance(found, str) else None


def download(repo: str, commit: str, name: str) -> Path | None:
    """The file in the cache, or None if the commit has no such file."""
    if huggingface_hub.try_to_load_from_cache(repo, name, revision=commit) is not None:
        return cached_file(repo, commit, name)
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=commit))
    except utils.LocalEntryNotFoundError as error:
        raise _explained(error.__cause__ or error, repo, commit) from None
    except utils.EntryNotFoundError:
        return None
    except Exception as error:
        raise _explained(error, repo, commit) from None


def _ask(repo: str, revision: str, file: str, seconds: float) -> str:
    """The client's own time limit covers neither a name's look-up nor its retries."""
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            url = huggingface_hub.hf_hub_url(repo, file, revision=revision)
            answer.set_result(huggingface_hub.get_hf_file_metadata(url, timeout=seconds).commit_hash)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        commit = answer.result(seconds)
    except utils.EntryNotFoundError as error:  # it names the commit that lacks the file
        commit = error.response.headers.get("X-Repo-Commit")
    if not _COMMIT.fullmatch(commit or ""):
        raise LookupError
    return str(commit)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explained(error: BaseException, repo: str, revision: str) -> EngineryError:
    status, log_in = _status(error), "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, utils.GatedRepoError):
        return EngineryError(f"The repo '{repo}' is gated.", f"Accept its terms on the hub, and {log_in}.")
    if isinstance(error, utils.RevisionNotFoundError):
        cause = f"The repo '{repo}' has no revision '{revision}'."
        return EngineryError(cause, "Name a branch, a tag or a commit. --refresh forgets a pinned commit.")
    if status in (401, 403, 404):
        cause = f"The hub has no repo '{repo}' that you may read (HTTP {status})."
        return EngineryError(cause, f"Check its name. If it is private, {log_in}.")
    if isinstance(error, OSError) and error.errno and error.filename:
        cause = f"'{repo}' cannot be written to the hub's cache: {error.strerror}."
        return EngineryError(cause, "Make room there, or name another folder in HF_HOME.")
    why = f"HTTP {status}" if status else type(error).__name__
    if isinstance(error, (TimeoutError, LookupError)):
        why = "it named no commit"
    return EngineryError(
        f"'{repo}' at '{revision}' needs the hub, which did not answer "
        f"({'HF_HUB_OFFLINE is set' if constants.HF_HUB_OFFLINE else why}).",
        "Build it once with a connection, or save the model in a folder and name that.",
    )
