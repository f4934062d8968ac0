from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipelines.example
from converters.cleanup.stage import clean_model
from converters.errors import EngineryError
from converters.evaluate.chance import near_chance
from converters.settings.cleanup import CleanSettings
from tests.converters.exports import export
from tests.converters.precision.networks import Net, Planned

RIGHT = {"mean": 127.5, "std": 127.5}
# Red is always the strongest, so that each colour changes its class when red and blue are swapped.
COLOURS = np.array([[red, green, 20] for red in (150, 240) for green in (30, 90, 150, 210)])
LABELS = np.arange(32) % 8


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Names the nearest colour, given pixels of -1..1. It has two more classes, for anything else."""
    folder = tmp_path_factory.mktemp("colours")
    centres = np.vstack([COLOURS / 127.5 - 1, [[-1, 0, 1], [2, 2, 2]]])
    net = Net()
    flat = net.op("flat", "Flatten", net.op("pool", "GlobalAveragePool", net.x))
    scores = net.op("scores", "Gemm", flat, 2 * centres, -np.square(centres).sum(1), transB=1)
    return export(folder, net.save(folder, scores)).graph


def planned(folder, exported, preprocess, labels=LABELS, form="fp32", export_to="clean", **options):
    (folder / export_to).mkdir()
    clean_model(exported, CleanSettings(preprocess=preprocess), folder / export_to)
    noise = np.random.default_rng(0).integers(-10, 10, (32, 16, 16, 3))
    for index, pixels in enumerate(COLOURS[LABELS, None, None] + noise):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    (listing := folder / "labels.txt").write_text("".join(f"{i}.png {n}\n" for i, n in enumerate(labels)))
    data = listing if form == "qdq" else None
    return Planned(folder / export_to / "clean.onnx", data, form, validation=listing, **options)


@pytest.mark.parametrize(
    ("preprocess", "labels", "cause"),
    [
        (RIGHT, LABELS + 1, "the labels count from 1, where the model counts from 0"),
        (RIGHT, 7 - LABELS, "the labels number the classes differently"),
        (RIGHT | {"color": "bgr"}, LABELS, "the colour order should be `color: rgb`"),
        (RIGHT | {"color": "bgr", "fold": True}, LABELS, "the colour order should be `color: rgb`"),
        (None, LABELS, "the scale should be `mean: 127.5, std: 127.5`"),
        ({"std": 2, "fold": True}, LABELS, "the scale should be `mean: 127.5, std: 127.5`"),
        (
            {"color": "bgr"},
            LABELS + 1,
            "the colour order should be `color: rgb` and the scale should be `mean: 127.5, std: 127.5`, and "
            "the labels count from 1",
        ),
    ],
)
def test_a_model_near_chance_fails_with_the_cause(tmp_path, exported, preprocess, labels, cause):
    with pytest.raises(EngineryError, match="near chance for 10 classes") as caught:
        planned(tmp_path, exported, preprocess, labels)
    assert f"Likely cause: {cause}" in caught.value.cause and "top-1 is 100%" in caught.value.cause


def test_the_right_scale_is_named_though_an_earlier_one_comes_near(tmp_path):
    example = Path(pipelines.example.__file__).parent
    (clean := tmp_path / "clean").mkdir()
    clean_model(export(tmp_path, example / "shapes.onnx").graph, CleanSettings(), clean)
    with pytest.raises(EngineryError, match=r"the scale should be `mean: 127\.5, std: 127\.5`"):
        Planned(clean / "clean.onnx", None, "fp32", validation=example / "validation.txt")


@pytest.mark.parametrize("form", ["fp32", "fp16", "qdq"])
def test_it_does_so_in_every_precision_and_names_no_cause_that_it_has_not_seen(tmp_path, exported, form):
    assert planned(tmp_path, exported, RIGHT, form=form).check.figures["top1"] == 1
    shuffled = np.random.default_rng(1).permutation(LABELS)
    with pytest.raises(EngineryError, match="near chance") as caught:
        planned(tmp_path, exported, RIGHT, shuffled, form, "again")
    assert "Likely cause" not in caught.value.cause


def test_a_top1_of_zero_lifts_the_rule(tmp_path, exported):
    assert planned(tmp_path, exported, RIGHT, LABELS + 1, accuracy={"top1": 0}).check.status == "passed"


@pytest.mark.parametrize(
    ("hits", "count", "classes", "near"),
    [
        (1, 500, 1000, True),
        (0, 5, 1000, True),
        (0, 2, 1000, False),
        (150, 500, 1000, False),
        (17, 32, 2, True),
        (26, 32, 2, False),
        (1, 3, 2, False),
    ],
)
def test_few_samples_must_be_beyond_bad_luck(hits, count, classes, near):
    labels = np.arange(count) % classes
    predicted = np.where(np.arange(count) < hits, labels, (labels + 1) % classes)
    assert near_chance(predicted, labels, classes) == near


def test_one_class_for_everything_is_chance_unless_the_labels_are_one_class_too():
    zeros = np.zeros(100, int)
    assert near_chance(zeros, (np.arange(100) < 30).astype(int), 2)
    assert not near_chance(zeros, zeros, 2)
