import json
import os
import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.converters.caffe.cases import FORKS
from tests.converters.caffe.networks import SOURCE, write_network
from tests.converters.onnx.models import write_cnn

EXPORT = """
import hashlib, json, pathlib, sys
from tests.converters.exports import export
for source in json.loads(sys.argv[2]):
    made = export(pathlib.Path(sys.argv[1]), source, batch={"min": 1, "max": 2})
    files = b"".join(file.read_bytes() for file in sorted(made.graph.parent.iterdir()))
    print(hashlib.sha256(files).hexdigest(), made.findings.model_dump_json())
"""


def test_exports_have_the_same_bytes_in_another_process_and_folder(tmp_path):
    write_network(tmp_path / "1", FORKS["detection"])
    write_cnn(tmp_path / "1" / "m.onnx", "N, 3, 8, 8", external=True)
    shutil.copytree(tmp_path / "1", tmp_path / "2")
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", EXPORT, tmp_path / seed, json.dumps([SOURCE, "m.onnx"])],
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": seed},
        ).splitlines()
        for seed in "12"
    )
    assert first == second and len(first) == 2
