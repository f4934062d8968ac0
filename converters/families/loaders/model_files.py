"""This module reads a model's files alike from a folder and from one commit of a repo."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

from converters.errors import EngineryError, first_few
from converters.families.saved_folder import CONFIG, WEIGHTS, folder_of, shard_names
from converters.pytorch.messages import Loaded


class ModelFiles:
    """These are the files in a folder."""

    def __init__(self, named: Path) -> None:
        self.named = named
        self.title = folder_of(named).name

    def first_of(self, names: Sequence[str]) -> Path | None:
        return next((file for name in names if (file := folder_of(self.named) / name).is_file()), None)

    def require(self, names: Sequence[str]) -> Path:
        if file := self.first_of(names):
            return file
        raise EngineryError(
            f"'{self.title}' has no {first_few(names, 4, ' or ')}.",
            "Name a model that timm or transformers has saved. For an ONNX or Ultralytics file in a repo, "
            "download the file and name it.",
        )

    @property
    def folder(self) -> Path:
        return self.require([CONFIG]).parent

    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.require([CONFIG]).read_bytes()))
        except (ValueError, TypeError) as error:
            cause = f"The {CONFIG} of '{self.title}' is damaged: {error}."
            raise EngineryError(cause, "Save the model again.") from error

    def weights(self, names: Sequence[str] = WEIGHTS) -> Path:
        """The file of weights, or their index with every shard beside it."""
        file = self.require([self.named.name] if self.named.name in WEIGHTS else names)
        for shard in shard_names(file):
            self.require([shard])
        return file


class HubFiles(ModelFiles):
    """These are the files of one commit. Each is downloaded when it is first asked for."""

    def __init__(self, repo: str, revision: str) -> None:
        from converters.families.loaders.downloads import commit_of

        self.named, self.title = Path(), repo
        self.commit = commit_of(repo, revision)

    def first_of(self, names: Sequence[str]) -> Path | None:
        from converters.families.loaders.downloads import cached_file, download

        found = (find(self.title, self.commit, name) for find in (cached_file, download) for name in names)
        return next(filter(None, found), None)

    def stamped(self, loaded: Loaded) -> Loaded:
        """The model that was loaded from these files, with their commit on its card."""
        return loaded._replace(card={**(loaded.card or {}), "commit": self.commit})
