"""This module has what the families on Hugging Face's hub share. It needs the standard library alone."""

from __future__ import annotations

from pathlib import Path

from converters.families.family import Family
from converters.families.saved_folder import model_files, saved_config
from converters.frontends.frontend import StoredSource


class HubFamily(Family):
    """The models of such a family come from the hub, or from a folder that is laid out as its repos are."""

    libraries = ("torch", "onnxscript", "safetensors", "torchvision", "timm", "transformers")
    keys: tuple[str, ...] = ("weights", "weights_key", "ignore_weights", "allow_pickle", "exporter", "args")

    def files_of(self, named: Path) -> list[Path]:
        return model_files(named) if saved_config(named) else super().files_of(named)

    def is_downloaded(self, source: StoredSource) -> bool:
        """Whether any of the model's files come from the hub."""
        return bool(source.get("name"))

    def find_commit(self, source: StoredSource, refresh: bool) -> str | None:
        """Asks the hub which commit the source's name stands for. Some of timm's weights lie elsewhere."""
        from converters.isolation.call import call_isolated

        arguments = {"name": source["name"], "refresh": refresh}
        commit: str | None = call_isolated(f"{self.loader}:find_commit", arguments, source["python"])
        return commit


class HuggingFace(HubFamily):
    """Only a repo's own files say whether it is timm's or transformers'."""

    name = "huggingface"
    prefix = "hf"
    loader = "converters.families.loaders.huggingface"
    keys = (*HubFamily.keys, "trust_remote_code")
