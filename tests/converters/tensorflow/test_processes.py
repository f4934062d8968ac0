"""What only a process of its own can show."""

import shlex
import shutil
import sys

import pytest

from converters.errors import EngineryError

HIDE = """
import sys
sys.modules.update(dict.fromkeys({names}))
"""
OUR_LIBRARIES = ["pydantic", "onnx_ir", "onnxruntime", "onnxscript", "onnxsim", "luigi"]


def interpreter_without(folder, names):
    """This interpreter, posing as an environment that lacks some modules."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(HIDE.format(names=names))
    script = folder / "python"
    script.write_text(
        f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(folder))} exec {shlex.quote(sys.executable)} "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize(
    ("maker", "name", "choices"),
    [
        ("small_ssd:make", "ssd", {"form": "saved_model", "fpn": True}),
        ("keras_models:make", "m.h5", {"kind": "recurrent", "version": 2}),
    ],
)
def test_same_bytes_from_another_folder_and_environment(export_alone, worker, tmp_path, maker, name, choices):
    (tmp_path / "here").mkdir()
    worker.make(maker, path=tmp_path / "here" / name, **choices)
    moved = shutil.copytree(tmp_path / "here", tmp_path / "some where else") / name
    first = export_alone(tmp_path / "here" / name)
    second = export_alone({"path": moved, "python": interpreter_without(tmp_path / "env", OUR_LIBRARIES)})
    assert first.proved and second.proved
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.interface == second.interface
    assert (first.findings.repairs, first.findings.facts) == (second.findings.repairs, second.findings.facts)


def test_says_what_to_install(export_alone, tmp_path):
    (tmp_path / "m.pb").write_bytes(b"\x0a\x00")
    with pytest.raises(EngineryError, match=r"(?s)needs tf2onnx.*pip install tensorflow tf2onnx"):
        export_alone(
            {"path": tmp_path / "m.pb", "python": interpreter_without(tmp_path / "env", ["tf2onnx"])}
        )
