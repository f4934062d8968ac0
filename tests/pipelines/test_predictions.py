"""`Predictor`, `enginery run` and a folder's own predictor/, on builds of a model that finds a red square."""

import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx import parser
from PIL import Image

import pipelines
from converters.errors import EngineryError
from converters.predictor.folder import BuildFolder
from tests.pipelines.project import Project, ran, write_pictures
from tests.targets.kit.boards import FakeBoard
from tests.targets.transports.sshd import sshd  # noqa: F401

# A box for each quarter of the input, whose score for each class is how much of that colour it has.
QUARTERS = """
<ir_version: 8, opset_import: ["": 13]>
quarters (float[N,3,16,16] image) => (float[N,4,4] boxes, float[N,4,3] scores)
<float[1,4,4] corners = {0,0,8,8, 8,0,16,8, 0,8,8,16, 8,8,16,16}, int64[3] flat = {0,3,4},
 float tiny = {1e-6}, float[3,3,1,1] mix = {0.97,0.011,0.013, 0.017,0.95,0.019, 0.023,0.029,0.93}>
{
    mixed = Conv(image, mix)
    pooled = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(mixed)
    table = Reshape(pooled, flat)
    scores = Transpose<perm = [0, 2, 1]>(table)
    best = ReduceMax<axes = [2]>(scores)
    nudge = Mul(best, tiny)
    boxes = Add(corners, nudge)
}
"""
RED = {
    "class": 0,
    "label": "red",
    "score": pytest.approx(0.97, abs=0.02),
    "box": pytest.approx([16, 0, 32, 8], abs=0.01),
}


def square(row=0, column=1):
    """A photo of 32 by 16, with one red quarter."""
    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[16 * row : 16 * row + 16, 16 * column : 16 * column + 16, 0] = 255
    return pixels[::2]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Kits of the finder and of a classifier, for TensorRT 8.5: NMS is a plugin, and the builder rounds."""
    project = Project(tmp_path_factory.mktemp("predictions"))
    onnx.save(parser.parse_model(QUARTERS), project.folder / "finder.onnx")
    write_pictures(project.folder / "pictures", 20)
    (project.folder / "colours.txt").write_text("red\ngreen\nblue\n")
    project.settings["models"]["finder"] = {
        "source": {"path": "finder.onnx"},
        "batch": {"min": 1, "opt": 2, "max": 2},
        "preprocess": {"std": 255, "filter": "nearest"},
        "detection": {"head": "boxes_scores", "units": "pixels", "score": 0.3, "max": 4},
        "labels": "colours.txt",
        "calibration": {"data": "pictures", "method": "minmax"},
        "precision": ["fp32", "fp16", "int8"],
        "targets": ["plugins"],
    }
    project.settings["targets"] = {name: {"tensorrt": "8.5", "local": False} for name in ("plugins", "board")}
    project.add(targets=["board"], batch={"min": 2, "opt": 3, "max": 3}, labels=list("abcd"))
    project.built()
    return project


@pytest.fixture
def finder(built):
    return built.out / "finder/plugins-fp32"


@pytest.fixture(scope="module")
def carried(built, tmp_path_factory):
    """The classifier's folder, on a board that has run its kit."""
    home = tmp_path_factory.mktemp("board")
    folder = shutil.copytree(built.out / "tiny/board-fp32", home / "build")
    subprocess.run([FakeBoard(home).python, folder / "kit/build.py"], check=True, capture_output=True)
    return folder


def saved(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(square() if pixels is None else pixels).save(path, **options)
    return path


def predictions(folder):
    return json.loads((folder / "predictions.json").read_text())


def on_board(python, folder, *arguments):
    done = subprocess.run([python, "-m", "predictor", *arguments], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def assert_as_simulated(found, folder):
    simulation = pipelines.Predictor(folder, on="simulation")
    assert found["ran_on"] == "engine" and found["images"]
    for entry in found["images"]:
        assert entry["classes"] == [
            b | {"score": pytest.approx(b["score"], abs=1e-5)} for b in simulation(entry["path"])["classes"]
        ]


def test_each_precision_is_simulated_from_its_folder_alone(built, tmp_path, capsys):
    scores = set()
    for precision in ("fp32", "fp16", "int8"):
        folder = shutil.copytree(built.out / f"finder/plugins-{precision}", tmp_path / precision)
        shutil.rmtree(folder / "kit")
        assert BuildFolder(folder).fact("prepare", "plugin_ops")
        predictor = pipelines.Predictor(folder)
        assert (
            predictor.ran_on == "simulation" and f"{precision.upper()} simulation" in capsys.readouterr().err
        )
        found = predictor(square())
        assert found["objects"] == [RED]
        scores.add(float(found.scores[0]))
    assert len(scores) == 3


def test_a_list_gives_a_list_and_a_call_may_interrupt_a_stream(finder, tmp_path):
    with pipelines.Predictor(finder, on="simulation") as predictor:
        found = predictor([saved(tmp_path / "a.png"), Image.fromarray(square(1, 0)), square()[:, :, ::-1]])
        assert [each.boxes.round().tolist() for each in found] == [
            [[16, 0, 32, 8]],
            [[0, 8, 16, 16]],
            [[16, 0, 32, 8]],
        ]
        assert (found[0]["path"], found[2].classes.tolist()) == (str(tmp_path / "a.png"), [2])
        for each in predictor.stream([square()] * 3):
            assert each["objects"] == [RED] and not len(predictor(square() * 0).boxes)
    with pytest.raises(EngineryError, match="closed"):
        predictor(square())


def test_other_labels_change_the_manifest_and_run_no_stage(built, tmp_path):
    project = built.copy_to(tmp_path / "copy")
    (project.folder / "colours.txt").write_text("rot\ngrün\nblau\n")
    assert not ran(project.built())
    assert project.read("finder/plugins-fp16/manifest.json")["labels"] == ["rot", "grün", "blau"]
    (project.folder / "colours.txt").write_text("background\nred\ngreen\nblue\n")
    assert "has 4 names" in project.built().notes[0]
    assert not project.read("finder/plugins-fp16/manifest.json")["labels"]


def test_a_folder_of_an_earlier_release_runs_or_says_why_not(built, tmp_path):
    for name in ("tiny/board-fp32", "finder/plugins-fp16"):
        manifest = built.read(f"{name}/manifest.json")
        del manifest["labels"], manifest["facts"]["prepare"]["simulation"]
        manifest["interface"] = {key: manifest["interface"][key] for key in ("inputs", "outputs", "axes")}
        folder = shutil.copytree(built.out / name, tmp_path / name)
        (folder / "manifest.json").write_text(json.dumps(manifest))
    assert pipelines.Predictor(tmp_path / "tiny/board-fp32")(square()).probabilities.sum() == pytest.approx(1)
    with pytest.raises(EngineryError, match=r"(?s)an earlier Enginery.*enginery build"):
        pipelines.Predictor(folder)
    with pytest.raises(EngineryError, match=r"Name one of .*board-fp32"):
        pipelines.Predictor(tmp_path)


def test_run_takes_pictures_as_they_come(finder, enginery, tmp_path):
    turned, photos, out = Image.Exif(), tmp_path / "photos", tmp_path / "photos/seen"
    turned[0x112] = 6
    saved(photos / "a/1.png", np.rot90(square()), exif=turned)
    saved(photos / "b/1.png", np.dstack([square(), square()[..., :1]]))
    saved(photos / "b/deep.png", square()[..., 0] * np.uint16(257))
    (photos / "b/cut.jpg").write_bytes(saved(tmp_path / "whole.jpg").read_bytes()[:-20])
    for _ in range(2):
        status, printed = enginery(
            "run", finder, photos / "a/1.png", photos / "b", photos, "--out", out, "--score", 0.1
        )
        assert status == 1 and "cut.jpg" in printed and "simulation" in printed and "adds none" in printed
        found = predictions(out)
        assert [entry["objects"] for entry in found["images"][:2]] == [[RED], [RED]]
        assert len(found["images"][2]["objects"]) == 3 and len(found["images"]) == 3
        assert (found["ran_on"], found["skipped"][0]["path"]) == ("simulation", str(photos / "b/cut.jpg"))
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*.png")) == [
        "a/1.png",
        "b/1.png",
        "b/deep.png",
    ]
    drawn = np.asarray(Image.open(out / "a/1.png"))
    assert drawn.shape == square().shape and (drawn != square()).any()


def test_run_writes_over_neither_its_inputs_nor_other_files(finder, enginery, tmp_path):
    photo, other = saved(tmp_path / "a/1.png"), saved(tmp_path / "b/1.png")
    assert enginery("run", finder, photo, "--out", tmp_path / "seen")[0] == 0
    for given, out, cause in (
        ("a", "a", "own input"),
        ("seen", "seen", "own input"),
        ("a", "b", "no earlier run"),
    ):
        status, printed = enginery("run", finder, tmp_path / given, "--out", tmp_path / out)
        assert status == 1 and cause in printed
    assert (np.asarray(Image.open(photo)) == square()).all() and other.read_bytes() == photo.read_bytes()


def test_a_video_keeps_its_frames_and_their_times(finder, enginery, tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "clip.mov", "w") as video:
        stream = video.add_stream("png", 10, width=65, height=33, pix_fmt="rgb24")
        for tick in (0, 1, 5):
            frame = av.VideoFrame.from_image(Image.fromarray(square(0, tick % 2)).resize((65, 33)))
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    status, printed = enginery("run", finder, tmp_path, "--out", tmp_path / "seen")
    assert status == 1 and "broken.mp4' cannot be read" in printed
    frames = [
        (e["frame"], e["time"], round(e["objects"][0]["box"][2]))
        for e in predictions(tmp_path / "seen")["images"]
    ]
    assert frames == [(0, 0, pytest.approx(32, abs=1)), (1, 0.1, 65), (2, 0.5, 65)]
    with av.open(tmp_path / "seen/clip.mp4") as drawn:
        assert [frame.time for frame in drawn.decode(video=0)] == pytest.approx([0, 0.1, 0.5])


@pytest.mark.parametrize("release", ["7.1", "8.5", "11.0.0.114"])
def test_the_folders_own_predictor_runs_the_engine_in_memory_that_it_takes_once(
    built, carried, tmp_path, release
):
    board, engine = FakeBoard(tmp_path, release), carried / "kit/result/model.engine"
    named = [] if release == "8.5" else ["--engine", engine]
    photos = sorted((built.folder / "pictures").iterdir())[:7]
    status, printed = on_board(board.python, carried, *photos, "--out", tmp_path / "seen", *named)
    assert status == 0 and "Fake GPU" in printed, printed
    assert_as_simulated(predictions(tmp_path / "seen"), carried)
    calls = [name for name, _ in board.calls]
    assert not any("Alloc" in name for name in calls[calls.index("cuMemcpyHtoDAsync_v2") :])
    assert calls.count("cuMemHostAlloc") == calls.count("cuMemFreeHost") == 3
    assert [size // (3 * 16 * 16 * 4) for name, size in board.calls if "HtoD" in name] == [3, 3, 2]


@pytest.mark.parametrize(
    ("board", "here"),
    [({"release": "10.3"}, "TensorRT 10.3.3.1"), ({"compute_capability": "7.2"}, "capability 7.2")],
)
def test_another_tensorrt_or_gpu_is_named_beside_the_builds(carried, tmp_path, board, here):
    status, printed = on_board(FakeBoard(tmp_path, **board).python, carried, saved(tmp_path / "a.png"))
    assert status == 1 and "is for TensorRT 8.5.3.1 on Fake GPU (compute capability 8.7)" in printed
    assert here in printed.partition("This machine has")[2] and "Traceback" not in printed


def test_a_kits_engine_must_be_there_and_have_passed(built, carried, tmp_path):
    with pytest.raises(EngineryError, match=r"(?s)no engine yet.*build\.py"):
        BuildFolder(built.out / "tiny/board-fp32").engine()
    result = shutil.copytree(carried, tmp_path / "copy") / "kit/result"
    for name, change, cause in (
        ("check", {"status": "failed"}, "did not pass"),
        ("engine", {"identity": ""}, "not built by"),
    ):
        (result / f"{name}.json").write_text(
            json.dumps(json.loads((result / f"{name}.json").read_text()) | change)
        )
        with pytest.raises(EngineryError, match=cause):
            BuildFolder(tmp_path / "copy").engine()


MASKS = """
<ir_version: 8, opset_import: ["": 13]>
masks (float[N,3,16,16] image) => (float[N,48,4] boxes, float[N,48] scores, float[N,48] classes,
                                   float[N,1] count, float[N,48,4,4] masks)
<int64[4] planes = {0,48,4,4}, float[4] whole = {0,0,1,1}, float zero = {0}, float one = {1}>
{
    masks = Reshape(image, planes)
    rows = ReduceMax<axes = [3], keepdims = 0>(masks)
    nothing = Mul(rows, zero)
    boxes = Add(nothing, whole)
    classes = ReduceMax<axes = [2], keepdims = 0>(nothing)
    scores = Add(classes, one)
    pixels = Flatten(image)
    count = ReduceMax<axes = [1]>(pixels)
}
"""


def test_only_the_masks_that_were_found_leave_the_gpu(carried, tmp_path):
    """The model finds as many objects as the photo's highest value, and its masks are the photo's rows."""
    model, board = parser.parse_model(MASKS), FakeBoard(tmp_path)
    tensors = [
        [
            {"name": v.name, "dtype": 1, "shape": [d.dim_value or -1 for d in v.type.tensor_type.shape.dim]}
            for v in side
        ]
        for side in (model.graph.input, model.graph.output)
    ]
    folder = shutil.copytree(carried, tmp_path / "build")
    (folder / "model.engine").write_text(
        json.dumps({"io": tensors, "graph": model.SerializeToString().hex()})
    )
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["interface"]["inputs"][0]["preprocess"] |= {"mean": [0], "std": [1]}
    outputs = [tensor | {"shape": ["batch", *tensor["shape"][1:]]} for tensor in tensors[1]]
    manifest["interface"] |= {"outputs": outputs, "meanings": {t["name"]: t["name"] for t in outputs}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for count in (3, 0, 2):
        pixels = np.zeros((16, 16, 3), np.uint8)
        pixels[count - 1] = count
        saved(tmp_path / f"photos/{count}.png", pixels)
    assert on_board(board.python, folder, tmp_path / "photos", "--out", tmp_path / "seen")[0] == 0
    found = [
        [each["mask"]["counts"] for each in e["objects"]] for e in predictions(tmp_path / "seen")["images"]
    ]
    assert found == [[], ["0P8"], ["0P8"]]  # the last mask is full, and the empty ones are left out
    assert sum(size for name, size in board.calls if "DtoH" in name) == 4 * (3 * (48 * 6 + 1) + 5 * 16)


def test_run_uses_the_targets_board_and_says_when_it_is_away(built, project, enginery, sshd, tmp_path):  # noqa: F811
    board = FakeBoard(tmp_path)
    keys = sshd.settings(python=str(board.python), remote_folder=str(tmp_path / "remote"))
    (build,) = project.add(batch={"min": 1, "max": 8}).target(tensorrt="8.5", **keys).built().builds
    line = ["run", build.folder, built.folder / "pictures", "--out", tmp_path / "seen", "--no-drawing"]
    status, printed = enginery(*line)
    assert status == 0 and "on Fake GPU, at board" in printed, printed
    assert_as_simulated(predictions(tmp_path / "seen"), build.folder)
    assert not list((tmp_path / "remote/enginery/jobs").iterdir())
    board.set(compute_capability="5.3")
    status, printed = enginery(*line, "--on", "engine")
    assert status == 1 and "At board: The engine is for" in printed
    board.set(crash="run")
    status, printed = enginery(*line)
    assert status == 1 and "ended with status 139" in printed
    sshd.stop()
    status, printed = enginery(*line)
    assert status == 0 and "'board' cannot be reached" in printed
    assert predictions(tmp_path / "seen")["ran_on"] == "simulation"
    assert enginery(*line, "--on", "engine")[0] == 1
    board.set()
    project.target(tensorrt="8.5", python=str(board.python))
    assert enginery(*line)[0] == 0 and predictions(tmp_path / "seen")["ran_on"] == "engine"


ON_OLD_PYTHON = """
import sys, numpy as np
from predictor import Predictor, command, serving
from predictor.backend import Backend, batch_shape

class Recorded(Backend):
    ran_on = where = "recorded"
    def submit(self, count, score):
        self.count = count
    def collect(self):
        found = {"boxes": [[0, 0, 1, 1]], "scores": [0.9], "classes": [1], "count": [1], "angles": [0.1],
                 "masks": np.ones((1, 4, 4)), "keypoints": np.ones((1, 17, 3)), "logits": [1, 2],
                 "class_map": np.eye(16)}
        return [{name: np.float32(value) for name, value in found.items()}] * self.count
    def close(self):
        np.save(sys.argv[3], self.samples[0])

def _open(self, feed, *rest):
    feed = feed._replace(preprocessing=feed.preprocessing._replace(filter="bilinear", antialias=False))
    backend = Recorded(feed, np.zeros(batch_shape(feed), feed.dtype))
    backend.count = 1
    self.folder.meanings = {name: name for name in backend.collect()[0]}
    return backend

Predictor._open = _open
sys.exit(command.main(".", [sys.argv[1], "--out", sys.argv[2]]))
"""


def test_the_folders_predictor_works_under_python_36(finder, tmp_path):
    if not (python := os.environ.get("ENGINERY_PYTHON36")):
        pytest.skip("needs Python 3.6 with NumPy and Pillow: set ENGINERY_PYTHON36")
    folder, photo = shutil.copytree(finder, tmp_path / "build"), saved(tmp_path / "a.png", square()[:15, :29])
    for name, program in (("old", python), ("new", sys.executable)):
        line = [program, "-c", ON_OLD_PYTHON, photo, tmp_path / name, tmp_path / f"{name}.npy"]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True, env={"LANG": "C"})
        assert done.returncode == 0, done.stderr
    assert predictions(tmp_path / "old") == predictions(tmp_path / "new")
    np.testing.assert_allclose(np.load(tmp_path / "old.npy"), np.load(tmp_path / "new.npy"), atol=1.01 / 255)
    assert np.asarray(Image.open(tmp_path / "old/a.classes.png")).shape == (15, 29)
