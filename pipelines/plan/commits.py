"""This module pins a hub's branch or tag to a commit, so that a key stands for one set of files."""

import os
import re
from typing import Any

from converters.families.hub import HubFamily
from converters.frontends.sources import frontend_of
from pipelines.config.compiled import Slice
from pipelines.plan.tools import Installed
from pipelines.request import Request
from pipelines.store.hashing import digest_of
from pipelines.store.store import Store


class Commits:
    """A lock's commit comes first, and then the store's. Only a name that neither has goes to the hub."""

    def __init__(self, request: Request, store: Store, installed: Installed) -> None:
        self._request, self._store, self._installed = request, store, installed
        self._found: dict[str, str | None] = {}

    def pinned(self, piece: Slice, scope: str) -> Slice:
        """An export's slice, which loads the commit and has it in its key."""
        source = piece["settings"]["source"]
        if not source["name"]:
            return piece
        family = frontend_of(source)
        if not (isinstance(family, HubFamily) and family.is_downloaded(source)):
            return piece
        model, _, revision = source["name"].partition("@")
        commit = revision if re.fullmatch("[0-9a-f]{40}", revision) else self._commit(family, source, scope)
        if commit is None:
            return piece
        settings = piece["settings"] | {"source": source | {"name": f"{model}@{commit}"}}
        return piece | {"settings": settings, "portable": piece["portable"] | {"commit": commit}}

    def _commit(self, family: HubFamily, source: dict[str, Any], scope: str) -> str | None:
        locked = dict(self._request.commits)
        if self._request.lock:
            from pipelines.release.lock import read_lock

            locked = read_lock(self._request.lock).commits
        if source["name"] in locked:
            return locked[source["name"]]
        # Another release of timm may take a name for another repo.
        theirs = self._installed.for_python(source["python"]) if source["python"] else self._installed
        release = theirs.version("timm") if family.prefix == "timm" else None
        record = f"commits/{digest_of([scope, source['name'], release, os.environ.get('HF_ENDPOINT')])}"
        if record not in self._found:
            known = None if self._request.refresh else self._store.read(record)
            if known is None:
                known = {"commit": family.find_commit(source, self._request.refresh)}
                self._store.write(record, known)
            self._found[record] = known["commit"]
        return self._found[record]
