"""Checkpoints are read and screened here with stand-ins for Ultralytics' classes, which need no install."""

import collections
import importlib.metadata
import os
import pathlib
import pickle
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest

from converters.errors import EngineryError
from converters.families.ultralytics.checkpoint import read_checkpoint
from converters.frontends.sources import frontend_of
from converters.settings.source import Source
from tests.converters.exports import export

torch = pytest.importorskip("torch")
load_layers = pytest.importorskip("converters.families.ultralytics.allow_list").load_layers


@pytest.fixture
def named(monkeypatch):
    """Makes an object whose pickle names a class of another library."""

    def make(path, base=torch.nn.Module, /, **attributes):
        module, _, name = path.rpartition(".")
        parts = module.split(".")
        for parent in (".".join(parts[: at + 1]) for at in range(len(parts))):
            if parent not in sys.modules:
                monkeypatch.setitem(sys.modules, parent, types.ModuleType(parent))
        made = vars(sys.modules[module]).setdefault(name, type(name, (base,), {"__module__": module}))()
        for key, value in attributes.items():
            setattr(made, key, value)
        return made

    return make


@pytest.fixture
def network(named):
    def make(head="Detect", names=("cat", "dog"), channels=3, fields=(), **attributes):
        last = named(f"ultralytics.nn.modules.head.{head}", **{"nc": 2, **dict(fields)})
        layers = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Conv2d(channels, 4, 1)), last)
        attributes = {"stride": torch.tensor([8.0, 16, 32]).half(), **attributes}
        made = "ultralytics.nn.tasks.DetectionModel"
        return named(made, model=layers, yaml={}, names=dict(enumerate(names)), **attributes)

    return make


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def card(path, entries, **keys):
    torch.save(entries, path)
    return frontend_of({"path": str(path)}).describe(Source(path=path, **keys)).card


def test_the_card_is_read_with_no_torch_and_nothing_runs(tmp_path, network):
    pose = network("Pose", channels=1, fields={"kpt_shape": [5, 2]})
    entries = {"model": pose, "train_args": {"imgsz": 300}, "x": Call(os.mkdir, str(tmp_path / "ran"))}
    torch.save(entries, tmp_path / "best.pt")
    script = (
        "import sys; from converters.frontends.sources import frontend_of; path = sys.argv[1]\n"
        "family = frontend_of({'path': path}); assert 'pydantic' not in sys.modules\n"
        "from converters.settings.source import Source; card = family.describe(Source(path=path)).card\n"
        "print(card.task, card.shape, card.labels, card.detection.keypoints, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "best.pt"], text=True)
    assert printed == "pose (1, 320, 320) ('cat', 'dog') (5, 2) False\n"
    assert not (tmp_path / "ran").exists()


def test_the_averaged_network_comes_first(tmp_path, network):
    entries = {
        "model": network(),
        "ema": network("OBB", stride=torch.tensor([64.0])),
        "train_args": {"imgsz": 96},
    }
    averaged = card(tmp_path / "last.pt", entries)
    assert (averaged.task, averaged.shape) == ("obb", (3, 128, 128))
    assert card(tmp_path / "last.pt", entries, weights_key="model").task == "detect"
    assert card(tmp_path / "best.pt", entries | {"ema": None}).shape == (3, 96, 96)
    with pytest.raises(EngineryError, match="no network under 'teacher'"):
        card(tmp_path / "last.pt", entries, weights_key="teacher")


def test_names_of_other_classes_than_the_heads_are_left_out(tmp_path, network):
    assert card(tmp_path / "best.pt", {"model": network(names=["a", "b", "c"])}).labels == ()


def test_a_classifier_keeps_the_transforms_that_it_was_validated_with(tmp_path, network, named):
    def step(name, **attributes):
        return named(f"stand_in.transforms.{name}", object, **attributes)

    steps = [
        step("Resize", size=256, interpolation=Call(str, "bicubic")),
        step("CenterCrop", size=(224, 224)),
        step("Normalize", mean=torch.tensor([0.0, 0.5, 0.25, 1])[1:], std=(0.5, 0.5, 0.5)),
    ]
    classifier = network("Classify", transforms=step("Compose", transforms=steps))
    found = card(tmp_path / "best.pt", {"model": classifier, "train_args": {"imgsz": 224}}).preprocess
    assert (found.resize, found.crop_ratio, found.filter) == ("crop", 0.875, "bicubic")
    assert (found.mean, found.std) == ((127.5, 63.75, 255), (127.5,))


def test_a_yolov5_checkpoint_is_given_its_export_command(tmp_path, named):
    torch.save({"model": named("models.yolo.Model", yaml={})}, tmp_path / "v5.pt")
    with pytest.raises(EngineryError, match="YOLOv5 repository") as raised:
        export(tmp_path, "v5.pt")
    assert "python export.py --weights v5.pt --include onnx" in raised.value.fix


def test_other_and_damaged_files(tmp_path, network):
    torch.save({"model": network()}, tmp_path / "best.pt")
    whole = (tmp_path / "best.pt").read_bytes()
    torch.save(network().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "cut.pt").write_bytes(whole[:-100])
    for name in ("weights.pt", "cut.pt", "missing.pt"):
        assert frontend_of({"path": str(tmp_path / name)}).name == "pytorch"
    with zipfile.ZipFile(tmp_path / "bad.pt", "w") as archive:
        archive.writestr("bad/data.pkl", b"\x80\x02cultralytics.nn.tasks\nDetectionModel\n\xff")
    with pytest.raises(EngineryError, match="cannot be read as an Ultralytics checkpoint"):
        export(tmp_path, "bad.pt")
    with pytest.raises(EngineryError, match="does not take"):
        export(tmp_path, {"path": "best.pt", "args": {"nms": True}})


def test_a_missing_library_is_named_with_its_install_command(tmp_path, network):
    torch.save({"model": network()}, tmp_path / "best.pt")
    if list(importlib.metadata.distributions(name="ultralytics")):
        pytest.skip("this environment has Ultralytics")
    with pytest.raises(EngineryError, match="needs ultralytics") as raised:
        export(tmp_path, "best.pt")
    assert "pip install ultralytics" in raised.value.fix


def loaded(path, entries):
    torch.save(entries, path)
    return load_layers(path)


def test_layers_load_beside_what_training_leaves(tmp_path, named):
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)).half().eval()
    layers[0].forward = layers[0].forward  # as a fused layer has it
    layers[0].criterion = named("ultralytics.utils.loss.v8DetectionLoss", object, device=torch.device("cpu"))
    layers[1].detect = Call(getattr, torch.nn.Conv2d, "forward")
    arguments = named("ultralytics.yolo.utils.IterableSimpleNamespace", object, data=pathlib.PosixPath("a"))
    entries = {
        "ema": layers,
        "args": arguments,
        "fitness": np.float64(1),
        "curve": np.ones(2),
        "t": torch.half,
    }
    again = loaded(tmp_path / "last.pt", entries)["ema"].float()
    assert again[1].detect is torch.nn.Conv2d.forward
    picture = torch.rand(1, 3, 2, 2)
    assert torch.equal(again(picture), layers.float()(picture))


@pytest.mark.parametrize(
    ("held", "name"),
    [
        (Call(os.getcwd), "posix.getcwd"),
        (Call(eval, "1"), "builtins.eval"),
        (Call(pickle.loads, b"N."), "pickle.loads"),
        (collections.Counter(), "collections.Counter"),
        (torch.load, "torch.serialization.load"),
        (torch.nn.modules.module.register_module_forward_hook, "module.register_module_forward_hook"),
        (torch.nn.modules.module._IncompatibleKeys, "module._IncompatibleKeys"),
        (Call(getattr, torch.nn.ReLU, "__init__"), "getattr for '__init__'"),
        (Call(getattr, torch.nn.ReLU(), "register_forward_hook"), "getattr for 'register_forward_hook'"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, held, name):
    with pytest.raises(EngineryError, match=f"{name}, which is not a layer"):
        loaded(tmp_path / "best.pt", {"model": torch.nn.ReLU(), "extra": held})


def test_a_checkpoint_that_dill_saved_names_its_sets_through_a_function(tmp_path, network):
    torch.save({"model": network()}, tmp_path / "plain.pt")
    torch.save(torch.nn.ReLU(), tmp_path / "layer.pt")
    for name in ("plain", "layer"):
        with (
            zipfile.ZipFile(tmp_path / f"{name}.pt") as old,
            zipfile.ZipFile(tmp_path / f"{name}.pth", "w") as new,
        ):
            assert b"c__builtin__\nset\n" in old.read(f"{name}/data.pkl")
            for member in old.namelist():
                looked_up = b"cdill._dill\n_load_type\nX\3\0\0\0set\x85R"
                new.writestr(member, old.read(member).replace(b"c__builtin__\nset\n", looked_up))
    assert read_checkpoint(tmp_path / "plain.pth").stated.task == "detect"
    assert load_layers(tmp_path / "layer.pth")._non_persistent_buffers_set == set()


def test_a_file_cannot_run_a_layers_constructor(tmp_path):
    made = loaded(tmp_path / "best.pt", Call(torch.nn.Linear, 2, 3))
    assert type(made) is torch.nn.Linear and not vars(made)
