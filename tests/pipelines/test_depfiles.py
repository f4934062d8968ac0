"""An export that runs the user's code is keyed on all that the code read."""

import contextlib
import json
import os
import py_compile
import shutil
import subprocess
import sys
import venv

import luigi
import numpy as np
import pytest
from safetensors.numpy import save_file

import pipelines
from converters.evaluate.runtime import Session
from pipelines.plan.planner import make_plan
from pipelines.store.gc import collect
from pipelines.store.store import Store
from tests.pipelines.project import Project, ran

FACTORY = """\
import contextlib, ctypes, glob, importlib, json, os, pathlib, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
import h5py, numpy as np, torch, yaml
from safetensors import safe_open

HERE = pathlib.Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "common"))
import beside, from_pythonpath, editable, mapped, library, old_library

def number(path):
    return float(pathlib.Path(path).read_text())

def from_c(path):
    libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(8)
    libc.read(libc.open(path, 0), text, 7)
    return float(text.value)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        settings = yaml.safe_load(open("settings.yaml"))
        self.terms = [
            importlib.import_module("blocks." + settings["block"]).N,
            beside.N, from_pythonpath.N, editable.N, mapped.N, library.N,
            json.loads((HERE / "sizes.json").read_text()),
            float(np.load("mapped.npy", mmap_mode="r")[0]),
            float(safe_open("own.safetensors", "pt").get_tensor("n")),
            float(h5py.File("own.h5")["n"][()]),
            float(torch.jit.load("script.pt")(torch.zeros(1))),
            from_c(b"native.txt"),
            float(subprocess.check_output(["cat", "piped.txt"])),
            ThreadPoolExecutor().submit(pathlib.Path("threaded.txt").read_text).result().count("1"),
            len(os.listdir("classes")),
            len(glob.glob("*.extra")),
            number(max(pathlib.Path("epochs").glob("*.txt"), key=os.path.getmtime)),
            number(pathlib.Path("latest/n.txt").resolve()),
            number(os.path.expanduser("~/.cache/hub/n.txt")),
            number("override.txt") if os.path.exists("override.txt") else 1,
            float(os.environ["GAIN"]), float(os.getenv("UNSET_GAIN", 1)), library.setting(),
        ]
        with contextlib.suppress(FileNotFoundError):
            self.terms.append(number("optional.txt"))
        with contextlib.suppress(ImportError):
            import accelerator

    def forward(self, x):
        return x * (sum(self.terms) + number("in_forward.txt"))
"""
TERMS = 24
SITE = f"env/lib/python3.{sys.version_info.minor}/site-packages"
LIBRARY = """\
import os
N = float(open(__file__.replace(".py", ".txt")).read()) * float(os.environ.get("ASKED_AT_IMPORT", 1))
def setting():
    return float(os.environ.get("ASKED_BY_LIBRARY", 1))
"""
FINDER = """\
import importlib.util, sys
MAPPING = {"mapped": "%s"}
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, MAPPING[name]) if name in MAPPING else None
sys.meta_path.append(Finder)
"""
SAVE = """\
import h5py, torch
h5py.File("own.h5", "w")["n"] = 1.0
torch.jit.trace(lambda x: x + 1, torch.zeros(1)).save("script.pt")
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def factor(project, model="net"):
    session = Session(project.out / model / "exported.onnx")
    return float(next(iter(session.run({"x": np.ones((1, 1), "f")}).values())).item())


@contextlib.contextmanager
def changed(path, text):
    before = path.read_bytes() if path.exists() else None
    write(path.parent, {path.name: text})
    try:
        yield
    finally:
        path.unlink() if before is None else path.write_bytes(before)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """One export, in an environment of its own, of a network that multiplies by a sum of all it reads."""
    root = tmp_path_factory.mktemp("depfiles")
    venv.create(root / "env", symlinks=True)
    project = Project(root / "work/project")
    ones = ("native", "piped", "threaded", "in_forward", "v1/n", "v2/n", "epochs/1", "epochs/2", "classes/a")
    write(project.folder, {f"{name}.txt": "1" for name in ones} | {"a.extra": "", "sizes.json": "1"})
    write(project.folder, {"net.py": FACTORY, "settings.yaml": "block: small", "blocks/small.py": "N = 1"})
    os.utime(project.folder / "epochs/1.txt", (1, 1))
    (project.folder / "latest").symlink_to("v1")
    np.save(project.folder / "mapped.npy", np.ones(1))
    save_file({"n": np.ones(1)}, project.folder / "own.safetensors")
    subprocess.run([sys.executable, "-c", SAVE], cwd=project.folder, check=True)
    modules = ("work/common/beside", "path/from_pythonpath", "checkout/editable", "elsewhere/mapped")
    write(root, {f"{name}.py": "N = 1" for name in modules} | {"home/.cache/hub/n.txt": "1"})
    ours = [entry for entry in sys.path if entry.endswith("-packages")]
    installed = {
        "ours.pth": "\n".join(ours),
        "editable.pth": str(root / "checkout"),
        "mapped.pth": "import __editable___mapped_finder",
        "__editable___mapped_finder.py": FINDER % (root / "elsewhere/mapped.py"),
        "library.py": LIBRARY,
        "library.txt": "1",
        "a_library-1.0.dist-info/METADATA": "Name: a-library\nVersion: 1.0\n",
        "a_library-1.0.dist-info/RECORD": "library.py,,\n",
        "old_library.py": "",
        "old_library.egg-info/PKG-INFO": "Name: old_library\nVersion: 0.1\n",
        "old_library.egg-info/top_level.txt": "old_library\n",
    }
    write(root / SITE, installed)
    project.store = root / "store"
    source = {"path": "net.py", "factory": "Net", "python": str(root / "env/bin/python")}
    project.settings["models"]["net"] = {"source": source, "inputs": {"x": {"shape": [1]}}}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"PYTHONPATH": root / "path", "HOME": root / "home", "GAIN": 1}.items():
            patch.setenv(name, str(value))
        assert ran(project.save().built(until="ExportOnnx")) == {("net", "fp32", "ExportOnnx")}
        assert factor(project) == TERMS
        yield project, root


@pytest.fixture
def why(enginery):
    return lambda project: enginery("why", *project.options)[1].partition("CleanOnnx")[0]


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        *(
            (f"work/project/{name}", "2", f"file {name} (read by the source code) changed")
            for name in (
                *(
                    "blocks/small.py",
                    "settings.yaml",
                    "sizes.json",
                    "mapped.npy",
                    "own.safetensors",
                    "own.h5",
                ),
                *("script.pt", "native.txt", "piped.txt", "threaded.txt", "in_forward.txt", "v1/n.txt"),
            )
        ),
        ("work/common/beside.py", "N = 2", "file ../common/beside.py"),
        ("path/from_pythonpath.py", "N = 2", "file <sys.path>/from_pythonpath.py"),
        ("checkout/editable.py", "N = 2", "file <sys.path>/editable.py"),
        ("elsewhere/mapped.py", "N = 2", "elsewhere/mapped.py"),
        ("home/.cache/hub/n.txt", "2", "file ~/.cache/hub/n.txt"),
        (f"{SITE}/editable.pth", "", "file <sys.path>/editable.py (read by the source code) is gone"),
        (f"{SITE}/__editable___mapped_finder.py", FINDER % "other.py", "__editable___mapped_finder.py"),
        (f"{SITE}/library.txt", "2", "file <sys.path>/library.txt"),
        (f"{SITE}/library.py", "N = 2", "file <sys.path>/library.py"),
        (f"{SITE}/a_library-1.0.dist-info/METADATA", "Version: 1.1\n", "a-library changed from 1.0 to 1.1"),
        (f"{SITE}/old_library.egg-info/PKG-INFO", "Version: 0.2\n", "old-library changed from 0.1 to 0.2"),
        (f"{SITE}/accelerator.py", "", "module <sys.path>/accelerator (read by the source code) is new"),
        ("work/project/library.py", "N = 2", "module library (read by the source code) is new"),
        ("work/project/override.txt", "2", "override.txt (read by the source code) is new"),
        ("work/project/optional.txt", "2", "optional.txt (read by the source code) is new"),
        ("work/project/classes/b.txt", "", "listing classes/*"),
        ("work/project/b.extra", "", "listing *.extra"),
        ("work/project/epochs/1.txt", "2", "file epochs/1.txt"),
    ],
    ids=lambda value: value.rpartition("/")[2][:24],
)
def test_a_change_in_what_was_read_is_named_and_going_back_finds_the_export(exported, why, file, text, named):
    project, root = exported
    with changed(root / file, text):
        said = why(project)
        assert "would run" in said and named in said
    assert "up to date" in why(project)


@pytest.mark.parametrize("name", ["GAIN", "UNSET_GAIN", "ASKED_BY_LIBRARY", "ASKED_AT_IMPORT"])
def test_a_variable_that_was_read_counts_and_its_value_is_not_kept(exported, why, monkeypatch, name):
    monkeypatch.setenv(name, "s3cret")
    said = why(exported[0])
    assert f"variable {name} " in said and "s3cret" not in said


def test_a_link_or_a_search_path_that_leads_elsewhere_counts(exported, why, monkeypatch, tmp_path):
    project, _ = exported
    write(tmp_path, {"same/from_pythonpath.py": "N = 1", "other/from_pythonpath.py": "N = 2"})
    for folder, verdict in (("other", "would run"), ("same", "up to date")):
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / folder))
        assert verdict in why(project)
    for folder, verdict in (("v2", "link latest"), ("v1", "up to date")):
        (project.folder / "latest").unlink()
        (project.folder / "latest").symlink_to(folder)
        assert verdict in why(project)


def test_what_was_not_read_redoes_nothing_and_a_rerun_starts_no_framework(exported, monkeypatch):
    project, _ = exported
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # other tests import it
    write(project.folder, {"train.py": "", "notes.txt": "", "blocks/large.py": "", "epochs/log.csv": ""})
    write(project.folder, {"classes/a.txt": "listed, never opened"})
    os.utime(project.folder / "settings.yaml")
    monkeypatch.setenv("UNRELATED", "1")
    assert not ran(project.built(until="ExportOnnx"))
    monkeypatch.setattr(subprocess, "Popen", None)
    assert not ran(project.built(until="ExportOnnx"))
    assert "torch" not in sys.modules


def test_a_copy_on_another_machine_finds_the_export_and_follows_its_own_files(
    exported, why, tmp_path, monkeypatch
):
    project, root = exported
    for folder in ("work", "home"):
        shutil.copytree(root / folder, tmp_path / "deeper" / folder, symlinks=True)
    monkeypatch.setenv("HOME", str(tmp_path / "deeper/home"))
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    moved = Project(tmp_path / "deeper/work/project")
    moved.store = project.store
    with changed(project.folder / "sizes.json", "5"):
        assert not ran(moved.built(until="ExportOnnx"))
    with changed(moved.folder / "../common/beside.py", "N = 2"):
        assert "would run" in why(moved)


def test_an_edit_behind_a_pyc_that_python_would_trust_reaches_the_graph(exported):
    project, _ = exported
    module = project.folder / "blocks/small.py"
    py_compile.compile(module, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    dates = module.stat()
    with changed(module, "N = 3"):
        os.utime(module, ns=(dates.st_atime_ns, dates.st_mtime_ns))
        assert ran(project.built(until="ExportOnnx")) and factor(project) == TERMS + 2
    assert not ran(project.built(until="ExportOnnx")) and factor(project) == TERMS


PROTOTXT = """\
input: "x" input_shape { dim: 1 dim: 1 }
layer { name: "gain" type: "Gain" bottom: "x" top: "y" }
"""
CAFFE_LAYER = """\
import importlib
from converters.caffe.layer import caffe_layer

@caffe_layer("Gain")
def gain(layer, x):
    return layer.op("Mul", x, importlib.import_module("helper").gain())

import helper
"""
HELPER = """\
import os, pathlib
FILE = pathlib.Path(__file__).with_name("gain.txt")
def gain():
    return float(FILE.read_text())
"""


@pytest.fixture
def caffe(project):
    """A Caffe layer file is the cheapest code of a user's to export."""
    files = {"net.prototxt": PROTOTXT, "layers.py": CAFFE_LAYER, "helper.py": HELPER, "gain.txt": "2"}
    write(project.folder, files)
    project.settings["models"]["net"] = {"source": {"path": "net.prototxt", "layers": "layers.py"}}
    return project.save()


def test_keys_are_the_same_after_the_first_run_as_in_it_and_a_lock_covers_what_was_read(caffe, tmp_path):
    guess = make_plan(caffe.request(), Store(str(caffe.store))).steps()
    report = pipelines.run_release("1", caffe.request())
    assert report.ok and factor(caffe) == 2
    keys = [step.key for step in make_plan(caffe.request(), Store(str(caffe.store))).steps()]
    assert keys == [step.key for step in report.builds[0].build.steps.values()]
    assert not {step.key for step in guess} & set(keys)

    lock = caffe.out / "release/enginery.lock"
    assert str(tmp_path) not in lock.read_text()
    assert caffe.built(lock=lock, store=tmp_path / "empty", until="ExportOnnx")
    with changed(caffe.folder / "gain.txt", "3"):
        assert "file gain.txt (read by the source code) changed" in caffe.build(lock=lock).error
        assert ("net", "fp32", "BuildEngine") in ran(caffe.built()) and factor(caffe) == 3
    assert collect(Store(str(caffe.store)), 0, 0).results  # the release's pin keeps its depfile too
    assert not ran(caffe.built(lock=lock)) and factor(caffe) == 2


def test_two_folders_with_the_same_code_and_other_data_are_two_models(caffe):
    shutil.copytree(caffe.folder, caffe.folder / "other")
    write(caffe.folder, {"other/gain.txt": "3"})
    caffe.settings["models"]["other"] = {
        "source": {"path": "other/net.prototxt", "layers": "other/layers.py"}
    }
    caffe.save().built(until="ExportOnnx", workers=2)
    assert (factor(caffe), factor(caffe, "other")) == (2, 3)
    assert not ran(caffe.built(until="ExportOnnx"))


def test_a_file_that_is_edited_during_the_export_is_not_cached(caffe, enginery):
    editor = f"{caffe.folder}/edited"
    waits = HELPER.replace("return float(FILE.read_text())", "return wait(float(FILE.read_text()))") + (
        "def wait(value):\n"
        f"    os.close(os.open({editor!r}, os.O_WRONLY))\n"
        f"    os.close(os.open({editor!r} + '2', os.O_WRONLY))\n"
        "    return value\n"
    )
    write(caffe.folder, {"helper.py": waits})
    for pipe in (editor, f"{editor}2"):
        os.mkfifo(pipe)
    script = "cat edited; printf 5 > gain.txt; exec 3<>edited 4<>edited2; exec sleep 900"
    other = subprocess.Popen(["sh", "-c", script], cwd=caffe.folder)
    try:
        (build,) = caffe.build(until="ExportOnnx").builds
        assert "gain.txt changed while the run was reading it" in build.error
        assert "it failed last time" in enginery("why", *caffe.options)[1]
        assert caffe.built(until="ExportOnnx") and factor(caffe) == 5
    finally:
        other.kill()
        other.wait()


def test_a_path_that_is_spelt_out_stays_behind_when_the_project_is_copied(caffe, why, tmp_path):
    spelt = HELPER.replace(
        'pathlib.Path(__file__).with_name("gain.txt")', f"pathlib.Path('{caffe.folder}/gain.txt')"
    )
    write(caffe.folder, {"helper.py": spelt})
    caffe.built(until="ExportOnnx")
    shutil.copytree(caffe.folder, tmp_path / "copy")
    copy = Project(tmp_path / "copy")
    assert "up to date" in why(copy)
    write(caffe.folder, {"gain.txt": "3"})
    assert "would run" in why(copy)


def test_what_the_code_downloads_counts_and_what_it_logs_or_throws_away_does_not(caffe, why):
    downloads = HELPER + (
        "import tempfile\n"
        "if not FILE.exists():\n"
        "    FILE.with_suffix('.part').write_text('4')\n"
        "    FILE.with_suffix('.part').rename(FILE)\n"
        "print('built', file=open(FILE.with_name('log'), 'a'))\n"
        "with tempfile.NamedTemporaryFile() as file:\n"
        "    open(file.name).read()\n"
    )
    write(caffe.folder, {"helper.py": downloads})
    (caffe.folder / "gain.txt").unlink()
    assert caffe.built(until="ExportOnnx") and factor(caffe) == 4
    (caffe.folder / "log").unlink()
    assert "up to date" in why(caffe)
    write(caffe.folder, {"gain.txt": "3"})
    assert "file gain.txt" in why(caffe)


def test_where_the_system_hides_native_opens_a_file_that_the_code_names_counts(caffe, why, monkeypatch):
    native = HELPER.replace(
        "return float(FILE.read_text())",
        "import ctypes\n"
        "    libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(8)\n"
        "    libc.read(libc.open(os.fsencode(FILE), 0), text, 7)\n"
        "    return float(text.value)",
    )
    write(caffe.folder, {"helper.py": native})
    monkeypatch.setattr("converters.isolation.call.opens", lambda channel, *_: channel.close() or ())
    assert caffe.built(until="ExportOnnx") and factor(caffe) == 2
    write(caffe.folder, {"gain.txt": "3"})
    assert "file gain.txt" in why(caffe)


def test_a_keras_layer_file_is_followed(project, why):
    layer = (
        "import keras, helper\n"
        "class Gain(keras.layers.Layer):\n"
        "    def call(self, x):\n"
        "        return x * helper.gain()\n"
    )
    write(project.folder, {"layers.py": layer, "helper.py": HELPER, "gain.txt": "2"})
    save = (
        "import keras as k, layers; x = k.Input((1,), name='x'); k.Model(x, layers.Gain()(x)).save('m.keras')"
    )
    assert project.run("python", "-B", "-c", save)[0] == 0
    project.settings["models"]["net"] = {"source": {"path": "m.keras", "layers": "layers.py"}}
    assert project.save().built(until="ExportOnnx") and factor(project) == 2
    assert "up to date" in why(project)
    for name in ("gain.txt", "helper.py"):
        with changed(project.folder / name, "3"):
            assert f"file {name} (read by the source code) changed" in why(project)
    (depfile,) = Store(str(project.store)).names("depfiles")
    assert str(project.folder) not in json.dumps(Store(str(project.store)).read(depfile))


@pytest.mark.parametrize("workers", [1, 2])
def test_under_a_users_task_an_export_gets_its_key_and_runs_once(caffe, workers):
    task = pipelines.BuildEngine(config=caffe.config, out=caffe.out, store=caffe.store)

    class Mine(luigi.WrapperTask):
        def requires(self):
            return task

    assert luigi.build([Mine()], local_scheduler=True, no_lock=True, workers=workers) and factor(caffe) == 2
    assert not any(stage["cached"] for stage in caffe.report()["builds"][0]["stages"])
    assert task.complete() and not ran(caffe.built())
