"""A user's project in a temporary folder: tiny models, pictures, a config, and ways to run it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import pipelines
from pipelines.report.out_folder import RECORD

BIN = Path(sys.executable).parent


def write_model(path, seed=0, width=8):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (width, 3, 3, 3), "w2": (8, width, 3, 3), "w3": (4, 8)}
    weights = [numpy_helper.from_array(rng.normal(0, 0.3, s).astype("f4"), n) for n, s in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["image", "w1"], ["a"], "conv1", pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"], "relu1"),
        helper.make_node("Conv", ["b", "w2"], ["c"], "conv2", strides=[2, 2]),
        helper.make_node("Relu", ["c"], ["d"], "relu2"),
        helper.make_node("GlobalAveragePool", ["d"], ["e"], "pool"),
        helper.make_node("Flatten", ["e"], ["f"], "flatten"),
        helper.make_node("Gemm", ["f", "w3"], ["logits"], "head", transB=1),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 16, 16])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 4])
    graph = helper.make_graph(nodes, "tiny", [image], [logits], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def write_picture(path, seed):
    patches = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    Image.fromarray(patches).resize((16, 16), Image.Resampling.BILINEAR).save(path)


def write_pictures(folder, count, first_seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        write_picture(folder / f"{index}.png", first_seed + index)


def pretend_installed(folder, monkeypatch, name, version):
    info = folder / "site" / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    monkeypatch.setattr(sys, "path", [str(info.parent), *sys.path])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return found


def ran(report):
    """The (model, precision, task) of every stage that was not cached."""
    return {
        (b.model, b.precision, stage.task) for b in report.builds for stage in b.stages if not stage.cached
    }


def tasks_run(report):
    return {task for _, _, task in ran(report)}


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "enginery.yaml"
        self.out = folder / "out"
        self.store = folder / "store"
        self.settings = {"models": {}, "targets": {"desktop": {"tensorrt": "rtx"}}}
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, name="tiny", seed=0, **settings):
        """A tiny classifier; with calibration pictures, if it is to have a low precision."""
        write_model(self.folder / f"{name}.onnx", seed)
        model = {"source": {"path": f"{name}.onnx"}, "preprocess": {"mean": 128, "std": 128}}
        if settings.get("precision", "fp32") != "fp32":
            write_pictures(self.folder / "pictures", 20)
            model["calibration"] = {"data": "pictures", "method": "minmax"}
        self.settings["models"][name] = model | settings
        return self.save()

    def target(self, name="desktop", **settings):
        self.settings["targets"][name] = settings
        return self.save()

    def save(self):
        self.config.write_text(yaml.safe_dump(self.settings, sort_keys=False))
        return self

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder)
        project = Project(folder)
        project.settings = json.loads(json.dumps(self.settings))
        return project

    def request(self, **options):
        return pipelines.select(self.config, **{"out": self.out, "store": self.store} | options)

    def build(self, **options):
        return pipelines.build(self.request(**options))

    def built(self, **options):
        report = self.build(**options)
        assert report.ok, [report.error, *(build.error for build in report.builds)]
        return report

    @property
    def options(self):
        return ["--config", str(self.config), "--out", str(self.out), "--store", str(self.store)]

    def start(self, program, *arguments, env=None, **more):
        command = [str(BIN / program), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | (env or {}), **pipes | more)

    def run(self, program, *arguments, **more):
        """The exit status, and all that the program printed."""
        process = self.start(program, *arguments, **more)
        try:
            printed, _ = process.communicate(timeout=900)
        finally:
            process.kill()
        return process.returncode, printed

    def report(self):
        return json.loads((self.out / "report.json").read_text())

    def read(self, name):
        return json.loads((self.out / name).read_text())

    def products(self):
        """Every file in out/ that must repeat from run to run."""
        changing = ("report.json", "report.html", "measurements.json", "model.engine", RECORD)
        files = (path for path in self.out.rglob("*") if path.is_file() and path.name not in changing)
        return {path.relative_to(self.out).as_posix(): path.read_bytes() for path in files}
