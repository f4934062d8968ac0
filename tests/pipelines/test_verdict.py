from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from converters.data.truth.class_maps import Runs
from converters.predictor.prediction import Patch
from pipelines.report import pictures
from pipelines.report.verdict import verdict_of
from pipelines.stages.clean import CleanOnnx

PASSED = {"name": "accuracy", "status": "passed"}


def outcome(checks=(PASSED,), estimate=0.7, **more):
    """A FAKE of an outcome: a build that a device ran, with its accuracy measured."""
    given = {"failed": None, "status": "built", "verified": True, "warnings": [], "limits": {}}
    given |= {"metric": {"name": "map"}, "figures": {"map": 0.5, "retained": 0.995}}
    given |= {"over_fp16": None, "findings": lambda *_: {"estimated_latency": estimate}}
    accuracy = next((check for check in checks if check["name"] == "accuracy"), {})
    return SimpleNamespace(gathered=lambda _: checks, check=lambda *_: accuracy, **given | more)


@pytest.mark.parametrize(
    ("case", "answer", "reason"),
    [
        ({}, "yes", None),
        ({"verified": False}, "unproven", "No device"),
        ({"status": "partial"}, "unproven", "stopped before"),
        ({"checks": (), "metric": {}, "figures": {}}, "unproven", "not measured"),
        ({"checks": (PASSED, {"name": "source parity", "status": "not_run"})}, "unproven", "source parity"),
        (
            {"checks": (PASSED | {"status": "not_run"},), "metric": {"name": "map", "photos": 3}},
            "unproven",
            "too few samples (3)",
        ),
        ({"figures": {"map": 0, "source": {"map": 0}}}, "review", "nothing of its validation data"),
        ({"figures": {"map": 0.5, "engine": {"map": 0.2, "simulation": {"map": 0.4}}}}, "review", "50.0%"),
        ({"estimate": 0.99}, "review", "By an estimate, it is no faster than FP16"),
        ({"estimate": 0.99, "over_fp16": 0.8}, "yes", None),
        ({"over_fp16": 1.1}, "review", "On the device it is no faster than FP16"),
        ({"warnings": ["Mind this."]}, "review", "a warning"),
        ({"figures": {"retained": 0.95}}, "review", "95.0% of the float model's accuracy"),
        ({"figures": {"retained": 0.95}, "limits": {"retained": 0.9}}, "yes", None),
        ({"figures": {"retained": 0.995, "engine": {"retained": 0.9}}}, "review", "90.0%"),
        ({"figures": {"agreement": 0.9}, "metric": {"name": "agreement"}}, "review", "own predictions"),
        ({"failed": (SimpleNamespace(stage=CleanOnnx), None)}, "no", "CleanOnnx failed"),
    ],
)
def test_a_yes_is_only_for_what_was_shown(case, answer, reason):
    verdict = verdict_of(outcome(**case))
    assert verdict.answer == answer
    assert verdict.reasons == [] if reason is None else reason in verdict.reasons[0]


OBJECT = {"class": 2, "label": "ox", "score": 0.9, "box": [0, 0, 1024, 512]}
SQUARE = np.pad(np.ones((100, 100), bool), [(300, 112), (700, 224)])


@pytest.mark.parametrize(
    "stored",
    [
        {"objects": [OBJECT | {"mask": Patch(0, 0, SQUARE).rle((1024, 512))}]},
        {"objects": [OBJECT | {"keypoints": [[750, 350, 1]]}]},
        {"objects": [OBJECT | {"corners": [[750, 350], [900, 350], [900, 500], [750, 500]]}]},
        {"class_map": Runs.of(SQUARE - 1).as_json()},
    ],
)
def test_a_stored_prediction_is_drawn_where_it_lies_on_the_smaller_picture(tmp_path, monkeypatch, stored):
    Image.new("RGB", (1024, 512)).save(photo := tmp_path / "photo.png")
    monkeypatch.setattr(pictures, "_url", np.asarray)
    listed = [
        {"name": "a", "path": path, "source": {"objects": []}, "build": stored} for path in (photo, "gone")
    ]
    (pair,) = pictures.differences(SimpleNamespace(metric={}, differences=listed))
    assert not pair.source.any() and pair.build[175, 375].any() and not pair.build[100, 200].any()
