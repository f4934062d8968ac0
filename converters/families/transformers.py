"""This module has the family of the models that transformers has saved in a folder."""

from pathlib import Path

from converters.families.hub import HubFamily
from converters.families.saved_folder import is_timm, saved_config
from converters.frontends.frontend import StoredSource


class Transformers(HubFamily):
    name = "transformers"
    loader = "converters.families.loaders.transformers"
    keys = (*HubFamily.keys, "trust_remote_code")

    def claims(self, source: StoredSource) -> bool:
        if source.get("name") or not source.get("path") or source.get("framework") not in (None, "pytorch"):
            return False
        config = saved_config(Path(source["path"]))
        return bool(config) and not is_timm(config)
