"""This module has the front end for Caffe."""

from pathlib import Path

from converters.errors import EngineryError
from converters.frontends.companions import files_beside, nearest_in_name
from converters.frontends.files import check_file
from converters.frontends.frontend import Companions, Frontend, StoredSource


class CaffeFrontend(Frontend):
    name = "caffe"
    exporter = "converters.caffe.export"
    suffixes = (".prototxt", ".caffemodel")
    keys = ("weights", "converter", "layers", "ignore_fields", "ignore_weights")
    libraries = ("caffe2onnx",)
    color = "bgr"

    def claims(self, source: StoredSource) -> bool:
        return ".caffemodel" in Path(source.get("weights") or "").suffixes

    def companions(self, file: Path) -> Companions:
        check_file(file, "the model's file")
        if ".caffemodel" not in file.suffixes:
            return Companions(file, nearest_in_name(file, files_beside(file, ".caffemodel")))
        definitions = [each for each in files_beside(file, ".prototxt") if "solver" not in each.name]
        deployed = [each for each in definitions if "deploy" in each.name]
        prototxt = nearest_in_name(file, deployed or definitions)
        if prototxt is None:
            raise EngineryError(f"There is no .prototxt beside '{file.name}'.", "Name the prototxt instead.")
        return Companions(prototxt, file)
