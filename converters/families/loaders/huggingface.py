"""This loader hands a repo of the hub to the library that saved it."""

from __future__ import annotations

from converters.families.loaders.downloads import commit_of, split_name
from converters.families.loaders.model_files import HubFiles
from converters.families.saved_folder import is_timm
from converters.pytorch.messages import Loaded, Model


def find_commit(name: str, refresh: bool) -> str:
    return commit_of(*split_name(name), refresh)


def load(source: Model) -> Loaded:
    files = HubFiles(*split_name(source.name or ""))
    if is_timm(files.config()):
        from converters.families.loaders import timm

        return files.stamped(timm.load_saved(source, files))
    from converters.families.loaders import transformers

    return files.stamped(transformers.load_saved(source, files))
