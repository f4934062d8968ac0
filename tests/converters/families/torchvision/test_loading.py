import hashlib
import sys

import pytest

from converters.errors import EngineryError
from converters.frontends.sources import frontend_of
from converters.pytorch.messages import Model
from converters.settings.source import Source
from tests.converters.exports import export

SMALL = {"images": {"shape": [3, 64, 64]}}
PUBLISHED = {"weights": "DEFAULT"}


def described(**source):
    source = Source(**source)
    return frontend_of(source.model_dump(mode="json")).describe(source)


@pytest.mark.parametrize(
    ("name", "args", "last", "task", "shape"),
    [
        ("googlenet", PUBLISHED, "fc", "classify", (3, 224, 224)),
        ("mobilenet_v3_small", {"reduced_tail": True, "num_classes": 5}, None, "classify", (3, 224, 224)),
        ("deeplabv3_mobilenet_v3_large", PUBLISHED, "classifier.4", "semantic", (3, 520, 520)),
        ("ssdlite320_mobilenet_v3_large", PUBLISHED, None, "detect", (3, 320, 320)),
        ("ssdlite320_mobilenet_v3_large", {"num_classes": 3}, None, "detect", (3, 320, 320)),
        ("retinanet_resnet50_fpn", PUBLISHED, None, "detect", (3, 800, 1333)),
    ],
    ids=[
        "transform_input",
        "reduced tail",
        "aux head",
        "SSDLite reduced",
        "SSDLite whole",
        "frozen batch norm",
    ],
)
def test_own_weights_give_the_network_that_was_trained(in_torch, tmp_path, name, args, last, task, shape):
    given = {"name": name, "file": tmp_path / "own.pth", "args": args, "last": last}
    error, card = in_torch("trainings:reloaded", given)
    given["file"].unlink()
    assert error < 1e-4
    assert (card["task"], card["shape"], card["labels"]) == (task, shape, [])


@pytest.mark.usefixtures("shared_process")
def test_published_weights_are_downloaded_once_and_known_by_their_hash(in_torch, tmp_path):
    name = "torchvision:squeezenet1_1"
    served, cached = in_torch("trainings:publish", {"name": "squeezenet1_1", "folder": tmp_path})
    card = described(name=name).card
    assert (card.labels[207], card.preprocess.crop_ratio) == ("golden retriever", 0.875)
    assert card.preprocess.mean == (123.675, 116.28, 103.53)

    by_hand = served.rename(tmp_path / "by_hand.pth")
    result = export(tmp_path, name, inputs=SMALL)
    assert (result.parity.status, result.findings.warnings) == ("passed", [])
    assert result.findings.facts["weights"] == "SqueezeNet1_1_Weights.IMAGENET1K_V1"
    assert result.findings.facts["weights_sha256"] == hashlib.sha256(by_hand.read_bytes()).hexdigest()

    cached.write_bytes(b"something else")
    with pytest.raises(EngineryError, match="SHA-256 does not start as its name says"):
        described(name=name)
    cached.unlink()
    with pytest.raises(EngineryError, match=r"not in PyTorch's cache(.|\n)*--weights squeezenet1_1-"):
        described(name=name)
    assert described(name=name, weights=by_hand).card == card


@pytest.mark.usefixtures("shared_process")
def test_weights_alone_or_under_a_wrong_name_get_the_line_to_type(in_torch, tmp_path):
    file = tmp_path / "best.pth"
    in_torch("trainings:write", {"name": "squeezenet1_1", "file": file, "args": {"num_classes": 9}})
    line = "`enginery build torchvision:squeezenet1_1 --weights best.pth`"
    with pytest.raises(EngineryError, match=f"but not the network(.|\n)*{line}"):
        described(path=file)
    with pytest.raises(EngineryError, match=f"belong to another network(.|\n)*{line}"):
        described(name="torchvision:squeezenet1_0", weights=file)


@pytest.mark.usefixtures("shared_process")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O", "Did you mean 'resnet50'"),
        ("raft_small", "no classifier, segmenter or detector"),
        ("resnet50@IMAGENET1K_V9", "no weights called 'IMAGENET1K_V9'"),
        ("keypointrcnn_resnet50_fpn", "Keypoint R-CNN, whose keypoints"),
    ],
)
def test_a_name_that_cannot_be_built(name, message):
    with pytest.raises(EngineryError, match=message):
        described(name=f"torchvision:{name}")


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    pytest.importorskip("torch")
    from converters.families.loaders.torchvision import load

    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(EngineryError, match=r"needs torchvision(.|\n)*-m pip install torchvision"):
        load(Model(**dict.fromkeys(Model._fields) | {"name": "torchvision:resnet18"}))
