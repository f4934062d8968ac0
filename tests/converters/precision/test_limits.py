"""Every limit is measured or is an error, on samples that had no part in making the plan."""

import shutil

import numpy as np
import pytest
from PIL import Image

from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.predictor.metrics import sqnr_db
from tests.converters.precision.networks import Net, Planned, inputs, residual, run, saved

FORMS = ["fp32", "fp16", "qdq", "cache", "nvdla"]
LIMITS = {"sqnr_db": 10, "agreement": 0.5, "top1": 0.5, "top1_drop": 0.2, "matched_detections": 0.5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("limits")


@pytest.fixture(scope="module")
def clean(folder):
    return residual(folder)


@pytest.fixture(scope="module")
def data(folder):
    return saved(folder, inputs(20))


@pytest.fixture(scope="module")
def trained(clean, data):
    planned = Planned(clean, data, method="minmax")
    path = planned.applied(typed=False)[0]
    planned.interface.write_beside(path)
    return path


def labelled(folder, clean, count, wrong=0):
    values = inputs(count, seed=7)
    labels = run(clean, values).argmax(1)
    labels[:wrong] = (labels[:wrong] + 3) % 10
    np.savez(path := folder / f"{count}-{wrong}.npz", x=values, labels=labels)
    return path


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [4, 20])
def test_top1_is_measured_in_every_form_on_any_number_of_samples(folder, clean, data, form, count):
    options = {"validation": labelled(folder, clean, count, wrong=count // 4), "method": "minmax"}
    with pytest.raises(EngineryError, match=r"top-1 is 0\.75, under 0\.99"):
        Planned(clean, data, form, {"top1": 0.99}, **options)
    planned = Planned(clean, data, form, {"top1": 0.5}, **options)
    assert planned.check.status == "passed" and planned.check.figures["samples"] == count
    assert planned.findings.measurements["limits"]["top1"] == 0.5


@pytest.mark.parametrize("key", LIMITS)
@pytest.mark.parametrize("path", ["fp32", "fp16", "own cache", "own Q/DQ"])
def test_a_limit_without_data_is_an_error(clean, trained, folder, data, key, path):
    options = {"form": path} if path.startswith("fp") else {"form": "cache"}
    if path == "own cache":
        names = ["x", "stem_pool", "first_relu", "joined_relu", "flat"]
        options["cache"] = folder / "own.cache"
        options["cache"].write_text("TRT-8503-X\n" + "".join(f"{name}: 3d000000\n" for name in names))
    with pytest.raises(EngineryError, match=f"accuracy.{key} cannot be measured"):
        Planned(trained if path == "own Q/DQ" else clean, None, accuracy={key: LIMITS[key]}, **options)


@pytest.mark.parametrize("key", ["top1", "top1_drop", "matched_detections"])
@pytest.mark.parametrize("form", FORMS)
def test_a_limit_that_the_samples_or_outputs_cannot_show_is_an_error(folder, clean, data, form, key):
    validation = saved(folder, inputs(3, seed=5))
    with pytest.raises(EngineryError, match=f"accuracy.{key} cannot be measured: it needs"):
        Planned(clean, data, form, {key: LIMITS[key]}, validation, method="minmax")


def test_a_model_with_its_own_qdq_is_held_to_top1_and_has_no_other_figure(folder, trained):
    validation = labelled(folder, trained, 24, wrong=6)
    assert Planned(trained, None, "qdq", {"top1": 0.7}, validation).check.figures["top1"] == 0.75
    with pytest.raises(EngineryError, match=r"top-1 is 0\.75, under 0\.99"):
        Planned(trained, None, "qdq", {"top1": 0.99}, validation)
    with pytest.raises(EngineryError, match=r"accuracy\.agreement cannot be measured.*no float model"):
        Planned(trained, None, "qdq", {"agreement": 0.5}, validation)


def test_int8_is_not_judged_on_the_samples_that_it_was_calibrated_on(clean, data):
    with pytest.raises(EngineryError, match="cannot be measured: there are 0 held-out samples"):
        Planned(clean, data, accuracy={"sqnr_db": 10})
    assert Planned(clean, data, "fp16", {"sqnr_db": 10}).check.status == "passed"


def test_a_collapse_fails_however_few_the_samples(folder, clean):
    with pytest.raises(EngineryError, match="SQNR is"):
        Planned(clean, saved(folder, inputs(4) / 100), validation=saved(folder, inputs(2, seed=3)))


@pytest.mark.parametrize("form", ["fp32", "fp16", "qdq"])
@pytest.mark.parametrize("bad", [-1, 0])
def test_a_sample_that_gives_no_numbers_fails_in_every_precision(tmp_path, form, bad):
    net = Net((8,))
    clean = net.save(tmp_path, net.op("y", "Log", net.x))
    values = np.abs(inputs(4, (8,)))
    data = saved(tmp_path, values + 1)
    values[2] = bad
    with pytest.raises(EngineryError, match=r"'y'.* NaN .*data\.npy\[2\]"):
        Planned(clean, data, form, validation=saved(tmp_path, values))


def test_nan_on_both_sides_is_no_agreement():
    assert sqnr_db([(np.float32([np.nan]), np.float32([np.nan]))]) == 0


def test_rows_that_were_calibrated_on_are_left_out_of_the_validation_data(folder, clean, data):
    mixed = np.concatenate([inputs(20)[:12], inputs(18, seed=4)]).astype(np.float64)
    planned = Planned(clean, data, validation=saved(folder, mixed), method="minmax")
    assert (planned.check.status, planned.check.figures["samples"]) == ("passed", 18)
    check = Planned(clean, data, validation=saved(folder, mixed[:20]), method="minmax").check
    assert check.status == "not_run" and "8 held-out samples (12 validation samples are also" in check.detail


def test_copies_of_one_sample_count_once(folder, clean, data):
    check = Planned(clean, data, validation=saved(folder, inputs(1, seed=4).repeat(20, 0))).check
    assert check.status == "not_run" and check.detail.startswith("1 held-out")


def test_copies_links_and_other_formats_of_calibration_images_are_not_held_out(tmp_path):
    net = Net()
    clean = net.save(tmp_path, net.conv("only", net.x, 3, 4), layout="nchw", preprocess={"std": 255})
    (data := tmp_path / "data").mkdir()
    (validation := tmp_path / "validation").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)):
        Image.fromarray(pixels).save(data / f"{index}.png")
        shutil.copy(data / f"{index}.png", validation / f"copy{index}.png")
        (validation / f"link{index}.png").symlink_to(data / f"{index}.png")
        Image.fromarray(pixels).save(validation / f"{index}.bmp")
    check = Planned(clean, data, validation=validation, method="minmax").check
    assert check.status == "not_run" and "0 held-out samples (120 validation" in check.detail
    # One folder for both is split, as it is without validation data.
    check = Planned(clean, data, validation=data, method="minmax").check
    assert (check.status, check.figures["samples"]) == ("passed", 16)


@pytest.mark.parametrize("calibrated", [True, False])
def test_samples_that_chose_the_method_or_the_layers_do_not_judge_them(tmp_path, monkeypatch, calibrated):
    net = Net()
    faint = net.conv("faint", net.conv("stem", net.x, 3, 32), 32, 4, kernel=1, relu=False, scale=1e-3)
    lifted = net.op("lifted", "Sub", net.op("raised", "Add", faint, 100.0), 100.0)
    clean = net.save(tmp_path, net.conv("last", net.op("restored", "Mul", lifted, 1e3), 4, 4, kernel=1))
    seen, figures = {}, Baseline.figures

    def spy(judge, variant, activity, most=None, *more):
        seen.setdefault(activity.split()[0], set()).update(sample.digest for sample in judge.samples[:most])
        return figures(judge, variant, activity, most, *more)

    monkeypatch.setattr(Baseline, "figures", spy)
    data, validation = saved(tmp_path, inputs(20)), saved(tmp_path, inputs(24, seed=2))
    planned = Planned(clean, data if calibrated else None, "fp16", validation=validation)
    assert planned.check.status == "passed" and "faint" in planned.plan.fp32
    assert seen["judging"].isdisjoint(seen["ranking"] | seen["keeping"])
    assert planned.check.figures["samples"] == len(seen["judging"]) == (24 if calibrated else 16)
    seen.clear()
    Planned(residual(tmp_path), data, validation=validation)
    assert seen["simulating"].isdisjoint(seen["trying"])
