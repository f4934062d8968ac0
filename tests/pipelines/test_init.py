import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from converters.errors import EngineryError
from converters.families.card import ModelCard
from converters.onnx.frontend import OnnxFrontend
from converters.settings.cleanup import Detection
from converters.settings.preprocess import Preprocess
from converters.settings.shapes import Span
from pipelines import cli
from pipelines.config import inspection
from pipelines.config.load import load_config
from pipelines.request import EXAMPLE
from tests.conftest import ROOT
from tests.converters.onnx.models import write_cnn
from tests.pipelines.project import write_model


@pytest.mark.parametrize(("fix", "shown"), [("Name the outputs.", False), ("The log names the node.", True)])
def test_a_frameworks_chatter_shows_only_if_the_error_points_to_it(monkeypatch, capfd, tmp_path, fix, shown):
    def inspect(*_):
        subprocess.run([sys.executable, "-c", "import sys; sys.stderr.write('chatter')"], check=True)
        raise EngineryError("It is refused.", fix)

    monkeypatch.setattr(inspection, "starter_config", inspect)
    (tmp_path / "model.pb").touch()
    assert cli.main(["init", str(tmp_path / "model.pb"), "--config", str(tmp_path / "enginery.yaml")]) == 1
    told = capfd.readouterr().err
    assert "It is refused." in told and ("chatter" in told) == shown


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A folder that holds best.onnx, as the current one."""
    shutil.copy(EXAMPLE.parent / "shapes.onnx", tmp_path / "best.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINERY_STORE", str(tmp_path / "store"))
    return tmp_path


def enginery(*arguments):
    command = [sys.executable, "-m", "pipelines", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def written(*options):
    assert cli.main(["init", "best.onnx", "--force", *options]) == 0
    return load_config(Path("enginery.yaml"))


def test_one_line_builds_and_a_second_keeps_the_first_engine_and_the_users_edit(here):
    first = enginery("build", "best.onnx")
    assert first.returncode == 0, first.stderr
    with (here / "out/enginery.yaml").open("a") as config:
        config.write("# mine\n")
    second = enginery("build", "best.onnx", "--target", "jetson-orin-nano:jetpack-6.2", "--precision", "fp32")
    assert second.returncode == 0, second.stderr
    assert (here / "out/best/rtx-fp16/model.engine").is_file()
    assert (here / "out/best/jetson-orin-nano-fp32/kit").is_dir()
    assert (here / "out/enginery.yaml.edited").read_text().endswith("# mine\n")
    assert list(load_config(here / "out/enginery.yaml").targets) == ["jetson-orin-nano"]


def test_the_same_line_inspects_the_model_again_only_once_it_has_changed(here, monkeypatch):
    inspected, describe = [], OnnxFrontend.describe
    monkeypatch.setattr(OnnxFrontend, "describe", lambda *given: inspected.append(1) or describe(*given))

    def inspections(*options):
        assert cli.main(["build", "best.onnx", "--until", "ExportOnnx", *options]) == 0
        return len(inspected)

    assert [inspections(), inspections(), inspections("--refresh")] == [1, 1, 2]
    write_model(here / "best.onnx")
    assert inspections() == 3 and "[batch, 3, 16, 16]" in (here / "out/enginery.yaml").read_text()


def test_a_config_of_the_users_in_out_is_not_replaced(here, capsys):
    (here / "enginery.yaml").write_text("mine")
    assert cli.main(["build", "best.onnx", "--out", "."]) == 1
    assert "did not write" in capsys.readouterr().err and (here / "enginery.yaml").read_text() == "mine"


def test_pictures_are_not_measured_with_a_guessed_preprocessing(here, capsys):
    assert cli.main(["build", "best.onnx", "--data", str(EXAMPLE.parent / "calibration")]) == 1
    assert "Fill in `preprocess`" in capsys.readouterr().err and (here / "out/enginery.yaml").is_file()


def test_each_option_becomes_its_key(here):
    targets = "rtx, Jetson-Orin-Nano:JetPack 6.2,jetson-orin-nano:jetpack-5.1.3,tensorrt:10.3"
    config = written(
        "--target", targets, "--bundle", "triton", "--precision", "FP32,int8", "--batch", "1,4,8"
    )
    names = ["rtx", "jetson-orin-nano-jetpack-6.2", "jetson-orin-nano-jetpack-5.1.3", "tensorrt-10.3"]
    assert list(config.targets) == names
    assert [target.bundles for target in config.targets.values()] == [()] + [("triton",)] * 3
    model = config.models["best"]
    assert model.precision == ("fp32", "int8") and model.batch == Span(min=1, opt=4, max=8)
    write_cnn(here / "best.onnx")
    shutil.copy(next((EXAMPLE.parent / "calibration").iterdir()), here)
    config = written("--target", "rtx,jetson-nano", "--ssh", "me@orin", "--size", "32x48", "--data", ".")
    assert [target.ssh for target in config.targets.values()] == [None, "me@orin"]
    model = config.models["best"]
    assert [each.shape for each in model.inputs.values()] == [(3, 32, 48)] and model.precision == ("fp16",)
    assert model.calibration.data.resolve() == model.validation.data.resolve() == here


def test_the_ultralytics_bundle_gets_a_target_of_its_own_beside_others(here):
    targets = written("--target", "jetson-nano", "--bundle", "ultralytics,deepstream").targets
    bundles = {name: target.bundles for name, target in targets.items()}
    assert bundles == {"jetson-nano": ("deepstream",), "jetson-nano-ultralytics": ("ultralytics",)}


def test_deepstream_gets_a_preprocessing_that_it_can_feed(here, monkeypatch):
    stated = Preprocess(resize="crop", mean=(120, 110, 100), std=(58, 57, 56))
    describe = OnnxFrontend.describe
    card = ModelCard(preprocess=stated)
    monkeypatch.setattr(OnnxFrontend, "describe", lambda *given: describe(*given)._replace(card=card))
    fed = written("--target", "jetson-nano", "--bundle", "deepstream").models["best"].preprocess
    assert (fed.resize, fed.fold, fed.std) == ("stretch", True, stated.std)


def with_metadata(path, shape, **metadata):
    model = onnx.load(write_cnn(path, shape))
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "detect"} | metadata)
    onnx.save(model, path)


def test_a_size_must_be_a_multiple_of_the_stride(here, capsys):
    with_metadata(here / "best.onnx", "N, 3, H, W", stride="64")
    assert cli.main(["init", "best.onnx", "--size", "96,128"]) == 1
    assert "stride, 64.\nFix: Give --size 128." in capsys.readouterr().err
    assert written("--size", "64,128")


def test_a_failure_says_where_the_keys_of_its_fix_are(here, capsys):
    assert cli.main(["build", "best.onnx", "--task", "detect"]) == 1
    assert "enginery build --config out/enginery.yaml" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "name"),
    [("net_1.4_224.onnx", "net_1_4_224"), ("best.v2.onnx", "best_v2"), ("my net.sim.onnx", "my_net")],
)
def test_a_version_stays_in_the_models_name(here, file, name):
    (here / "best.onnx").rename(file)
    assert cli.main(["init", file]) == 0
    assert list(load_config(Path("enginery.yaml")).models) == [name]


def test_what_a_model_states_fills_the_keys_that_preprocess_leaves_out(here, capsys):
    with_metadata(here / "best.onnx", "1, 3, 32, 32", stride="32")
    models = {
        "resized": "task: raw, preprocess: {resize: stretch}, targets: rtx",
        "scaled": "task: raw, preprocess: {mean: 100}, targets: rtx",
        "served": "task: raw, preprocess: {filter: nearest}, targets: nano",
        "own": "preprocess: {resize: stretch}, targets: rtx",
    }
    listed = ", ".join(f"{name}: {{source: best.onnx, {keys}}}" for name, keys in models.items())
    targets = "rtx: {tensorrt: rtx}, nano: {board: jetson-nano, bundles: deepstream}"
    Path("mine.yaml").write_text(f"models: {{{listed}}}\ntargets: {{{targets}}}")
    assert cli.main(["build", "--config", "mine.yaml", "--until", "PrepareTarget"]) == 0
    manifests = {
        path.parts[1]: json.loads(path.read_text()) for path in Path("out").glob("*/*/manifest.json")
    }
    fed = {
        name: Preprocess(**each["interface"]["inputs"][0]["preprocess"]) for name, each in manifests.items()
    }
    assert {name: (each.resize, each.pad, each.mean, each.std) for name, each in fed.items()} == {
        "resized": ("stretch", 114, (0,), (255,)),
        "scaled": ("letterbox", 114, (100,), (1,)),
        "served": ("letterbox", 0, (0,), (255,)),
        "own": ("stretch", 114, (0,), (1,)),
    }
    told = " ".join("".join(capsys.readouterr()).split())
    assert told.count("feeds it plain pixels") == 1


def test_all_that_a_model_states_is_in_its_config_as_text(here, monkeypatch):
    labels = (
        "no",
        "1.10",
        "a: b, #c]",
        "café ☕",
        "$HOME",
        "~",
        *(f"class {number}" for number in range(40)),
    )
    preprocess = Preprocess(resize="letterbox", pad=114, antialias=False, mean=(1, 2.5, 3), std=(255,))
    detection = Detection(head="yolov8", iou=0.7)
    card = ModelCard(task="segment", preprocess=preprocess, labels=labels, detection=detection)
    describe = OnnxFrontend.describe
    monkeypatch.setattr(OnnxFrontend, "describe", lambda *given: describe(*given)._replace(card=card))
    model = written().models["best"]
    assert (model.task, model.preprocess, model.detection) == ("segment", preprocess, detection)
    assert model.labels == labels
    assert written("--task", "raw").models["best"].detection is None


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("build missing.pt", "missing.pt does not exist"),
        ("build enginery.yaml", "--config enginery.yaml"),
        ("build best.onnx --config a.yaml", "Give only one"),
        ("build --size 640", "goes with a SOURCE"),
        ("build best.onnx --data nowhere", "--data 'nowhere' does not exist"),
        ("build best.onnx --size 0", "--size cannot be"),
        ("build best.onnx --batch 8,1", "smallest size first"),
        ("build best.onnx --precision in8", "int8"),
        ("build best.onnx --precision int8", "Add --data"),
        ("build best.onnx --size 48,40", "--size 48,40 does not fit the file"),
        ("build best.onnx --weights best.onnx", "--weights does not apply"),
        ("build best.onnx --task detekt", "detect"),
        ("build best.onnx --target tensorrt", "tensorrt:VERSION"),
        ("build best.onnx --target jetson-orin-nanno", "jetson-orin-nano"),
        ("build best.onnx --target jetson-orin-nano", "--target jetson-orin-nano:RELEASE"),
        ("build best.onnx --bundle deepstream", "cannot load"),
        ("build best.onnx --bundle tritn", "triton"),
        ("build best.onnx --target jetson-nano,jetson-orin-nano --ssh me@orin", "one machine"),
    ],
)
def test_a_mistake_on_the_command_line_is_named_before_anything_is_written(here, capsys, arguments, told):
    assert cli.main(arguments.split()) == 1
    assert told in capsys.readouterr().err and not (here / "out").exists()
