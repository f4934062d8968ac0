import numpy as np
import onnx
from onnx import numpy_helper

import pipelines
from converters.evaluate.runtime import Session
from tests.pipelines.project import Project, ran, write_pictures

BOARD = {"board": "jetson-orin-nano", "release": "jetpack-6.2"}


def labelled(project, name, wrong):
    """Twelve samples, of which the model gets all but the first `wrong` right."""
    values = np.random.default_rng(0).uniform(-1, 1, (12, 3, 1, 1)).astype("f4") * np.ones((16, 16), "f4")
    labels = Session(project.folder / "tiny.onnx").run({"image": values})["logits"].argmax(1)
    labels[:wrong] = (labels[:wrong] + 1) % 4
    np.savez(project.folder / name, image=values, labels=labels)


def test_fp32_is_held_to_its_limit_and_a_new_limit_rebuilds_nothing(tmp_path):
    project = Project(tmp_path).add(validation={"data": "v.npz"}, accuracy={"top1": 0.99}).target(**BOARD)
    labelled(project, "v.npz", wrong=3)
    (build,) = project.build().builds
    assert build.status == "failed" and "top-1 is 0.75, under 0.99" in build.error
    assert not (build.folder / "kit").exists()
    project.settings["models"]["tiny"]["accuracy"] = {"top1": 0.7}
    project.save().built()
    (entry,) = project.report()["builds"]
    assert (entry["figures"]["top1"], entry["limits"]) == (0.75, {"top1": 0.7})
    project.settings["models"]["tiny"]["accuracy"] = {"top1": 0.6}
    assert ("tiny", "fp32", "PrepareTarget") not in ran(project.save().built())


def test_fp32_takes_its_labels_from_the_calibration_data_and_refuses_a_limit_without_data(tmp_path):
    project = Project(tmp_path).add(calibration={"data": "c.npz"}).add("bare", accuracy={"sqnr_db": 30})
    labelled(project.target(**BOARD), "c.npz", wrong=12)
    tiny, bare = project.build().builds
    assert "near chance" in tiny.error and "Calibrate" not in [stage.task for stage in tiny.stages]
    assert "accuracy.sqnr_db cannot be measured" in bare.error


def test_a_model_with_nan_weights_is_not_built_in_fp32(tmp_path):
    project = Project(tmp_path).add().target(**BOARD)
    model = onnx.load(tmp_path / "tiny.onnx")
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(np.full((4, 8), np.nan, "f4"), "w3"))
    onnx.save(model, tmp_path / "tiny.onnx")
    assert "'w3' hold NaN" in project.build().builds[0].error


def test_without_preprocess_the_device_is_checked_on_raw_pixels(tmp_path):
    (build,) = Project(tmp_path).add(preprocess=None).target(**BOARD).built().builds
    assert np.load(build.folder / "kit/recorded/0-input-0.npy").max() > 128


def test_every_report_shows_the_judged_figure_beside_its_limit(tmp_path):
    project = Project(tmp_path).add(precision="int8", validation={"data": "others"}).target(**BOARD)
    write_pictures(tmp_path / "others", 16, first_seed=100)
    model = onnx.load(tmp_path / "tiny.onnx")
    model.graph.node[-1].output[0] = "raw"
    model.graph.node.append(onnx.helper.make_node("Softmax", ["raw"], ["logits"]))
    onnx.save(model, tmp_path / "tiny.onnx")
    figures = pipelines.run_nightly(project.request()).builds[0].figures
    judged, other = (f"SQNR {figures[name]:.1f} dB" for name in ("logit_sqnr_db", "sqnr_db"))
    (summary,) = project.out.glob("*.md")
    texts = [(project.out / "report.html").read_text(), summary.read_text()]
    for text in (project.run("enginery", "build", *project.options)[1], *texts):
        assert f"logit {judged} (min 15.0 dB)" in text and "(min 85.0%)" in text and other not in text
