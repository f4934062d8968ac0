"""This module has the front end for models that are ONNX already."""

from pathlib import Path

from converters.frontends.frontend import Frontend
from converters.onnx.data_files import external_data


class OnnxFrontend(Frontend):
    name = "onnx"
    exporter = "converters.onnx.export"
    suffixes = (".onnx",)
    keys = ("repair_ssd",)

    def files_behind(self, named: Path) -> list[Path]:
        return external_data(named) if named.is_file() else []
