"""This module has the front end for TensorFlow and Keras."""

from pathlib import Path

from converters.frontends.companions import files_within
from converters.frontends.frontend import Frontend, StoredSource
from converters.tensorflow.formats import CHECKPOINT_PART, SAVED_MODEL, is_checkpoint_prefix


class TensorFlowFrontend(Frontend):
    name = "tensorflow"
    exporter = "converters.tensorflow.export"
    suffixes = (".pb", ".pbtxt", ".meta", ".index", ".ckpt", ".keras", ".h5", ".hdf5", ".json")
    keys = ("weights", "tags", "signature", "pin", "repair_ssd", "layers", "allow_pickle")
    libraries = ("tensorflow", "tensorflow-cpu", "tf2onnx", "keras", "tf-keras", "h5py")

    def claims(self, source: StoredSource) -> bool:
        path = Path(source["path"])
        return path.is_dir() or is_checkpoint_prefix(path)

    def files_behind(self, named: Path) -> list[Path]:
        """A checkpoint is named by any one of its files, or by their common prefix."""
        if named.name in SAVED_MODEL:
            return files_within(named.parent / "variables") + files_within(named.parent / "assets")
        if named.is_dir() or not named.parent.is_dir():
            return []
        prefix = CHECKPOINT_PART.sub("", named.name)
        return sorted(file for file in named.parent.iterdir() if CHECKPOINT_PART.sub("", file.name) == prefix)
