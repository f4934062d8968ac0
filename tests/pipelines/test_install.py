"""The package as users get it. Its dependencies are borrowed from this environment, without the extras."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = (
    "torch",
    "tensorflow",
    "tf2onnx",
    "keras",
    "tf_keras",
    "safetensors",
    "s3fs",
    "enginery",
    "__editable__",
)


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), env=environment, **pipes, **options)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("converters", "targets", "pipelines"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("enginery_command.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = (
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for step in (("init", "-q"), ("add", "."), ("commit", "-qm", "Snapshot")):
        succeed(*git, *step, cwd=folder)
    return folder


def base_install(folder, requirement):
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    site = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(EXTRAS):
            (site / entry.name).symlink_to(entry)
    succeed(folder / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", requirement)
    assert (site / "pipelines/example/shapes.onnx").exists()
    return folder / "bin"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_bare_command(repository, tmp_path, form):
    requirement = f"git+{repository.as_uri()}"
    if form == "wheel":
        succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, repository)
        requirement = next(tmp_path.glob("*.whl"))
    programs, work = base_install(tmp_path / "venv", requirement), tmp_path / "work"
    work.mkdir()
    printed = succeed(programs / "python", "-m", "luigi", "--module", "pipelines", "BuildEngine", cwd=work)
    builds = json.loads((work / "out/report.json").read_text())["builds"]
    assert [(b["precision"], b["status"]) for b in builds] == [(p, "built") for p in ("fp32", "fp16", "int8")]
    assert builds[2]["figures"]["top1"] > 0.8 and "top-1" in printed and "built but not run" in printed
    assert (tmp_path / "cache/enginery/store/blobs").is_dir()

    (work / "net.py").write_text("def build(): ...")
    (work / "frozen.pb").write_bytes(b"\n\x03\n\x01x")
    (work / "extras.yaml").write_text(
        "models:\n"
        "  a: {source: {path: net.py, factory: build}, inputs: {x: {shape: [3]}}}\n"
        "  b: {source: frozen.pb}\n"
        "  c: {source: 'torchvision:resnet18'}\n"
    )
    result = run(programs / "enginery", "build", "--config", "extras.yaml", cwd=work)
    assert (
        result.returncode == 1
        and "-m pip install torch " in result.stdout
        and "-m pip install tensorflow " in result.stdout
        and "-m pip install torchvision " in result.stdout
    )
