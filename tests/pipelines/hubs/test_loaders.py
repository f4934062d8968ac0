import json
import sys

import pytest

from converters.errors import EngineryError
from converters.families.card import ModelCard
from converters.frontends.sources import frontend_of, source_files


@pytest.mark.parametrize(
    ("case", "task", "outputs", "labels"),
    [
        ("timm folder", "classify", {"output": [1, 3]}, ["a", "b", "c"]),
        ("timm own weights", "classify", {"output": [1, 3]}, []),
        ("timm training", "classify", {"output": [1, 5]}, []),
        ("timm resized", "classify", {"output": [1, 5]}, []),
        ("classifier", "classify", {"logits": [1, 3]}, ["cat", "1", "dog"]),
        ("resized", "classify", {"logits": [1, 3]}, ["cat", "1", "dog"]),
        ("sharded", "classify", {"logits": [1, 3]}, ["cat", "1", "dog"]),
        ("multi-label", "classify", {"scores": [1, 3]}, ["cat", "1", "dog"]),
        ("own weights", "classify", {"logits": [1, 5]}, []),
        ("own code, trusted", "classify", {"logits": [1, 3]}, ["cat", "1", "dog"]),
    ],
)
def test_a_network_is_the_librarys_own(outcomes, case, task, outputs, labels):
    found = outcomes[case]
    assert found.get("same"), found
    assert (found["task"], found["outputs"], found["labels"]) == (task, outputs, labels)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("timm random head", "fc.weight, fc.bias, which timm would fill with random"),
        ("timm other weights", "belong to another network"),
        ("timm misspelt", "Did you mean 'resnet1"),
        ("timm wrong tag", "resnet18.a1_in1k"),
        ("random head", "2 missing, which would be random: classifier.bias"),
        ("left over", "with no place in it"),
        ("text", "BertModel, which takes input_ids"),
        ("no processor", "processor.save_pretrained"),
        ("pickled", "source.allow_pickle"),
        ("own code", "source.trust_remote_code"),
        ("unsized", "states no size"),
    ],
)
def test_refusals(outcomes, case, words):
    assert words in outcomes[case]["error"]
    assert not outcomes[case].get("ran")


def test_backbones_and_segmenters(outcomes):
    assert outcomes["timm backbone"]["task"] == outcomes["backbone"]["task"] == "raw"
    assert list(outcomes["backbone"]["outputs"]) == ["last_hidden_state"]
    assert (outcomes["segformer"]["task"], outcomes["segformer"]["shape"]) == ("semantic", [3, 128, 160])
    assert outcomes["no processor, with inputs"]["preprocess"] is None


@pytest.mark.parametrize(
    ("case", "head"), [("yolos", ("softmax", 7, 30)), ("conditional_detr", ("sigmoid", "none", 100))]
)
def test_a_detectors_head(outcomes, case, head):
    detection = ModelCard(detection=outcomes[case]["detection"]).detection
    assert (detection.activation, detection.background, detection.max) == head


def test_the_train_scripts_options_give_the_preprocessing(outcomes):
    preprocess = outcomes["timm training"]["preprocess"]
    assert (preprocess["crop_ratio"], preprocess["mean"]) == (0.9, [63.75] * 3)


@pytest.mark.parametrize(
    ("case", "resize"),
    [
        ("timm folder", "squash"),
        ("ConvNeXt", "crop"),
        ("DeiT", "squash"),
        ("MobileViT", "crop"),
        ("EfficientNet", "stretch"),
        ("padded", "letterbox"),
    ],
)
def test_a_photo_becomes_the_librarys_input(outcomes, case, resize):
    assert outcomes[case]["preprocess"]["resize"] == resize
    assert outcomes[case]["difference"] < 2.5


def test_a_size_that_depends_on_the_photo_is_that_of_four_by_three(outcomes):
    found = outcomes["DETR"]
    assert (found["shape"], found["preprocess"]["resize"]) == ([3, 90, 120], "stretch")
    assert "stretched" in found["warnings"][0]


def test_a_training_checkpoint_is_recognised(saved):
    assert frontend_of({"path": str(saved / "model_best.pth.tar")}).name == "timm"
    assert frontend_of({"path": str(saved / "five.pt")}).name == "pytorch"


@pytest.mark.parametrize(
    ("config", "family"),
    [
        ({"model_type": "vit"}, "transformers"),
        ({"architecture": "resnet18", "pretrained_cfg": {}, "model_type": "timm_wrapper"}, "timm"),
        ({"class_name": "Sequential"}, "tensorflow"),
    ],
)
def test_a_folder_belongs_to_the_library_that_saved_it(tmp_path, config, family):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert frontend_of({"path": str(tmp_path)}).name == family


@pytest.mark.parametrize("named", ["", "config.json", "model.safetensors"])
def test_the_key_has_a_folders_model_and_not_its_checkpoints(tmp_path, named):
    files = [tmp_path / name for name in ("config.json", "model.safetensors", "preprocessor_config.json")]
    (tmp_path / "checkpoint-500").mkdir()
    for file in (*files, tmp_path / "checkpoint-500/optimizer.pt"):
        file.write_text('{"model_type": "vit"}')
    assert source_files({"path": str(tmp_path / named)}) == files


def test_a_missing_library_is_named_with_its_install_command(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    python.chmod(0o755)
    with pytest.raises(EngineryError, match=r"(?s)needs timm.*pip install timm"):
        frontend_of({"name": "timm:resnet18"}).find_commit(
            {"name": "timm:resnet18", "python": str(python)}, False
        )
