from converters.settings.preprocess import Preprocess
from targets.bundles.stage import check_bundles, write_bundles
from targets.settings.bundles import BundleSettings
from tests.targets.bundles.nvinfer_rules import assert_nvinfer_loads
from tests.targets.kit.graphs import classic, prepare

DETECTOR = """
detector (float[batch,3,300,300] image) => (float[batch,9,4] detection_boxes, float[batch,9] detection_scores,
    float[batch,9] detection_classes, float[batch,1] num_detections) {
    detection_boxes, detection_scores, detection_classes, num_detections = custom.Detect (image)
}"""


def picture(layout="nchw", **preprocess):
    return {"layout": layout, "preprocess": Preprocess(**{"color": "rgb"} | preprocess)}


def bundle(folder, kind, platform=None, labels=None, model=None, builder=None, engine=True, **graph):
    """Returns the bundle's folder and its warnings."""
    prepared = prepare(folder / "prepared", **{"picture": picture(), "typed": False} | graph)
    if labels is not None:
        (folder / "names.txt").write_bytes(labels.encode())
    settings = BundleSettings(
        name="faces",
        platform=platform or classic("8.5"),
        builder=builder or {},
        target={"bundles": kind},
        model={"labels": None if labels is None else folder / "names.txt"} | (model or {}),
    )
    check_bundles(prepared, settings)
    (folder / "engine").write_bytes(b"the engine")
    (folder / "out").mkdir()
    findings = write_bundles(prepared, folder / "engine" if engine else None, settings, folder / "out")
    if kind == "deepstream":
        assert_nvinfer_loads(folder / "out" / kind, "{}.{}".format(*settings.platform.deepstream_release))
    return folder / "out" / kind, findings.warnings
