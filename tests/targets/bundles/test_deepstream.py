import numpy as np
import pytest

from converters.errors import EngineryError
from converters.heads.nms.rules import Nms
from targets.catalogue.tables import load_catalogue
from tests.targets.bundles.bundling import DETECTOR, bundle, picture
from tests.targets.bundles.nvinfer_rules import assert_nvinfer_loads, read
from tests.targets.kit.graphs import RTX, classic

RELEASES = load_catalogue().releases
NHWC = "g (float[batch,20,30,3] image) => (float[batch,20,30,3] y) { y = Relu (image) }"
CLASSES_LAST = "g (float[batch,3,4,4] x) => (float[batch,1,1,2] y) { y = custom.F (x) }"
SSD = {
    "text": DETECTOR,
    "nms": Nms(score_threshold=0.3, iou_threshold=0.6, max_detections=9, class_offset=1),
    "class_count": 3,
}


def masks(output, op="custom.F", release="7.1", **options):
    return {
        "text": f"g (float[batch,3,32,48] x) => ({output} y) {{ v = {op} (x)  y = Identity (v) }}",
        "platform": classic("10.3", deepstream=release),
        "model": {"deepstream": {"network": "segmentation"} | options},
    }


MASKS = masks("float[batch,5,32,48]")


def properties(tmp_path, **case):
    folder, _ = bundle(tmp_path, "deepstream", **case)
    return read(folder / "config_infer.txt")["property"]


def test_an_ssd_gets_the_stock_parser_and_labels_by_class_id(tmp_path):
    folder, warnings = bundle(
        tmp_path, "deepstream", labels="\ufeffcat\r\ndog;hound\r\n\r\n", precision="fp16", **SSD
    )
    assert not warnings
    assert read(folder / "config_infer.txt") == {
        "property": {
            "gpu-id": "0",
            "gie-unique-id": "1",
            "onnx-file": "model.onnx",
            "model-engine-file": "model.onnx_b4_gpu0_fp16.engine",
            "batch-size": "4",
            "network-mode": "2",
            "infer-dims": "3;300;300",
            "model-color-format": "0",
            "net-scale-factor": "1",
            "offsets": "0;0;0",
            "scaling-filter": "1",
            "network-input-order": "0",
            "maintain-aspect-ratio": "0",
            "network-type": "0",
            "parse-bbox-func-name": "NvDsInferParseCustomTfSSD",
            "custom-lib-path": "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so",
            "num-detected-classes": "3",
            "cluster-mode": "4",
            "labelfile-path": "labels.txt",
        },
        "class-attrs-all": {"pre-cluster-threshold": "0.3"},
    }
    assert (folder / "labels.txt").read_text() == "background\ncat\ndog,hound\n"
    assert (folder / "model.onnx_b4_gpu0_fp16.engine").read_bytes() == b"the engine"
    assert (folder / "model.onnx").exists()
    app = read(folder / "app.txt")
    assert (app["primary-gie"]["config-file"], app["streammux"]["batch-size"]) == ("config_infer.txt", "4")


def test_a_background_that_comes_last_may_be_left_out_too(tmp_path):
    nms = Nms(score_threshold=0.3, iou_threshold=0.6, max_detections=9, background_class=2)
    folder, _ = bundle(tmp_path, "deepstream", labels="cat\ndog\n", **SSD | {"nms": nms})
    assert (folder / "labels.txt").read_text() == "cat\ndog\nbackground\n"


def test_raw_outputs_are_attached_as_tensor_meta_and_a_kit_lacks_only_the_engine(tmp_path):
    folder, _ = bundle(tmp_path, "deepstream", batch={"min": 1, "max": 2}, engine=False)
    config = read(folder / "config_infer.txt")["property"]
    assert (config["network-type"], config["output-tensor-meta"]) == ("100", "1")
    assert config["model-engine-file"] == "model.onnx_b2_gpu0_fp32.engine"
    apps = {"app.txt", "app_screen.txt", "app_file.txt"}
    assert {path.name for path in folder.iterdir()} == {*apps, "config_infer.txt", "model.onnx"}


def test_nvinfer_s_arithmetic_equals_preprocess(tmp_path):
    config = properties(tmp_path, picture=picture(color="bgr", mean=[104, 117, 123.5], std=[57.375] * 3))
    pixel = np.array([10, 128, 255])
    fed = float(config["net-scale-factor"]) * (pixel - np.array(config["offsets"].split(";"), float))
    np.testing.assert_allclose(fed, (pixel - [104, 117, 123.5]) / 57.375)
    assert config["model-color-format"] == "1"


def test_infer_dims_are_channels_first_even_for_nhwc(tmp_path):
    config = properties(tmp_path, text=NHWC, picture=picture("nhwc"))
    assert (config["infer-dims"], config["network-input-order"]) == ("3;20;30", "1")


@pytest.mark.parametrize(("align", "symmetric"), [("center", "1"), ("corner", "0")])
def test_a_letterbox_lies_where_it_was_measured_and_keeps_boxes_that_reach_into_it(
    tmp_path, align, symmetric
):
    fed = picture(resize="letterbox", pad=0, align=align)
    config = properties(tmp_path, picture=fed, platform=classic("10.3", deepstream="7.1"))
    assert (config["symmetric-padding"], config["crop-objects-to-roi-boundary"]) == (symmetric, "1")


def test_a_rebuild_by_deepstream_would_make_the_same_network(tmp_path):
    folder, warnings = bundle(
        tmp_path,
        "deepstream",
        picture=picture(resize="letterbox", pad=0),
        precision="int8",
        int8="cache",
        cache="TRT-8502-EntropyCalibration2\n",
        layer_precisions={"a;b\nc": "fp32", "pool": "fp16"},
        dla=1,
        builder={"workspace": "1GiB", "plugins": "/opt/my plugin.so"},
    )
    assert read(folder / "config_infer.txt")["property"].items() >= {
        ("model-engine-file", "model.onnx_b4_dla1_int8.engine"),
        ("network-mode", "1"),
        ("int8-calib-file", "calibration.cache"),
        ("layer-device-precision", r"a\;b\nc:fp32:gpu;pool:fp32:gpu"),
        ("enable-dla", "1"),
        ("use-dla-core", "1"),
        ("workspace-size", "1024"),
        ("maintain-aspect-ratio", "1"),
        ("symmetric-padding", "1"),
    }
    assert (folder / "calibration.cache").exists()
    assert "LD_PRELOAD='/opt/my plugin.so' deepstream-app" in (folder / "app.txt").read_text()
    assert not warnings


def test_a_classifier_has_its_labels_on_one_line_and_keeps_a_blank_one_s_place(tmp_path):
    folder, _ = bundle(tmp_path, "deepstream", labels="a\n\nc\nd\n")
    assert read(folder / "config_infer.txt")["property"]["network-type"] == "1"
    assert (folder / "labels.txt").read_text() == "a;class 1;c;d\n"


def test_labels_may_come_as_deepstream_s_own_classifiers_have_them(tmp_path):
    folder, warnings = bundle(tmp_path, "deepstream", labels="a;b;c;d;\n")
    assert ((folder / "labels.txt").read_text(), warnings) == ("a;b;c;d\n", [])


def test_classes_on_an_axis_that_nvinfer_does_not_read_are_attached_raw(tmp_path):
    assert properties(tmp_path, text=CLASSES_LAST, labels="a\nb\n")["network-type"] == "100"


@pytest.mark.parametrize(
    ("case", "order", "classes", "threshold"),
    [
        (masks("float[batch,5,32,48]", release="5.0"), None, "5", "0"),
        (masks("float[batch,32,48,5]", release="5.1"), "1", "5", "0"),
        (masks("float[batch,150,8,12]"), "0", "150", "0"),
        (masks("float[batch,8,12,150]", threshold=0.4), "1", "150", "0.4"),
        (masks("float[batch,32,48,1]", "Sigmoid", release="9.1"), "1", "1", "0.5"),
        (masks("float[batch,2,7,7]") | {"labels": "a\nb"}, "0", "2", "0"),
        (masks("float[batch,7,7,6]", properties={"segmentation-output-order": 1}), "1", "6", "0"),
    ],
)
def test_a_segmenter_s_config_tells_where_its_classes_are(tmp_path, case, order, classes, threshold):
    config = properties(tmp_path, **case)
    keys = ("segmentation-output-order", "num-detected-classes", "segmentation-threshold")
    assert [config.get(key) for key in keys] == [order, classes, threshold]


@pytest.mark.parametrize("release", sorted({row.deepstream for row in RELEASES.values() if row.deepstream}))
@pytest.mark.parametrize(
    "case",
    [SSD, {}, {"labels": "a\nb\nc\nd"}, {"picture": picture(resize="letterbox", pad=0)}, MASKS],
    ids=["detector", "raw", "classifier", "letterbox", "segmenter"],
)
def test_each_release_loads_each_kind_of_bundle(tmp_path, release, case):
    folder, _ = bundle(tmp_path, "deepstream", **case | {"platform": classic("8.5", deepstream=release)})
    assert_nvinfer_loads(folder, release)


def test_objects_and_small_inputs_are_scaled_on_the_gpu(tmp_path):
    assert properties(tmp_path / "small")["scaling-compute-hw"] == "1"
    secondary = {"deepstream": {"properties": {"process-mode": 2}}}
    assert properties(tmp_path / "objects", model=secondary, **SSD)["scaling-compute-hw"] == "1"


def test_a_size_that_depends_on_the_data_is_refused_beside_a_dynamic_input_too(tmp_path):
    text = "g (float[batch,3,batch,4] x) => (float[batch,n] y) { v = OP (x)  y = custom.F (v) }"
    bundle(tmp_path / "by size", "deepstream", text=text.replace("OP", "Relu"))
    with pytest.raises(EngineryError, match="depends on the data"):
        bundle(tmp_path / "by data", "deepstream", text=text.replace("OP", "NonZero"))


def test_a_uri_comes_whole_through_printf(tmp_path):
    uri = "rtsp://me:p%40ss@camera/my%20door%s"
    folder, _ = bundle(tmp_path, "deepstream", model={"deepstream": {"source": uri}})
    assert read(folder / "app.txt")["source0"]["uri"] % () == uri


@pytest.mark.parametrize(("release", "mode", "layers"), [("7.1", "0", None), ("8.0", "2", "exp:0:fp32:gpu")])
def test_a_rebuild_keeps_a_layer_with_a_colon_in_its_name_in_fp32(tmp_path, release, mode, layers):
    platform = classic("10.3", deepstream=release)
    config = properties(tmp_path, platform=platform, precision="fp16", layer_precisions={"exp:0": "fp32"})
    assert (config["network-mode"], config.get("layer-device-precision")) == (mode, layers)


def test_your_own_parser_and_properties(tmp_path):
    options = {
        "parser": "ParseMine",
        "parser_library": "/opt/mine.so",
        "properties": {"interval": 2, "gpu-id": 1},
    }
    config = properties(tmp_path, labels="face\n", model={"deepstream": options})
    assert config.items() >= {
        ("parse-bbox-func-name", "ParseMine"),
        ("custom-lib-path", "/opt/mine.so"),
        ("cluster-mode", "2"),
        ("interval", "2"),
        ("gpu-id", "1"),
    }


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"labels": "a\nb\nc\n"}, "has 3 names, but 'scores' has 4 values"),
        ({"picture": {"layout": "nchw"}}, "raw pixels"),
        ({"precision": "int8", "int8": "qdq"}, "cannot build it again"),
        ({"precision": "fp32", "int8": "qdq"}, "this graph has Q/DQ nodes"),
        (
            {"picture": picture(resize="letterbox", pad=0), "platform": classic("7.2", deepstream="5.1")},
            "right and below",
        ),
    ],
)
def test_what_deepstream_does_differently_is_a_warning(tmp_path, case, said):
    (warning,) = bundle(tmp_path, "deepstream", **case)[1]
    assert said in warning


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"picture": picture(std=[58.4, 57.1, 57.4])}, r"(?s)one scale factor.*preprocess\.fold: true"),
        ({"picture": {}}, "'image' is not one"),
        ({"platform": RTX}, "cannot load a TensorRT-RTX engine"),
        ({"picture": picture(resize="crop")}, "cannot crop"),
        ({"picture": picture(resize="letterbox", pad=114)}, "pads with black"),
        ({"picture": {"layout": "nchw", "range": (-1, 1)}}, "would feed pixels of 0..255"),
        ({"batch": 2048}, "up to 1024"),
        ({"text": NHWC, "picture": picture("nhwc"), "platform": classic("7.2.1")}, "layout: nchw"),
        (SSD | {"text": DETECTOR.replace("[batch,1]", "[batch]")}, "no axis but the batch"),
        (
            {
                "text": "g (float[batch,3,4,4] x, float[batch] k) => (float[batch,2] y) { y = F (x, k) }",
                "model": {"deepstream": {"parser_library": "/opt/mine.so"}},
            },
            "cannot use the input 'k'",
        ),
        (masks("float[batch,2]", "LogSoftmax", network="classifier"), "before the LogSoftmax"),
        (masks("float[batch,1,32,48]", "ArgMax"), "holds class ids"),
        (masks("int32[batch,5,32,48]"), "float32 class scores"),
        (masks("float[batch,32,48]"), "float32 class scores"),
        (masks("float[batch,32,48,5]", release="5.0"), "would read the rows"),
        (masks("float[batch,5,8,12]", release="8.0"), "at the input's size"),
        (masks("float[batch,7,7,7]"), "which axis holds the classes"),
        (masks("float[batch,5,32,48]", parser="Mine", parser_library="/m.so"), "no custom segmentation"),
        ({"picture": picture() | {"dtype": "uint8"}}, "feeds float32"),
        (
            {"text": NHWC, "picture": picture("nhwc"), "platform": classic("7.2", deepstream="5.1")},
            "layout: nchw",
        ),
        (
            {"text": "g (float[batch,3,4,4] x) => (float[48,2] y) { y = custom.F (x) }"},
            "doesn't start with the batch",
        ),
        (
            {"text": "g (float[batch,3,4,4] x) => (float[batch,n] y) { y = custom.F (x) }"},
            "depends on the data",
        ),
        (
            {"text": "g (float[1,3,4,4] x, float[1,1] k) => (float[1,1] y) { y = custom.F (x, k) }"},
            "also has 'k'",
        ),
        (SSD | {"labels": "cat\n"}, "from 1 to 2, but 'labels' has 1"),
        (SSD | {"labels": "none\nbackground\ncat\ndog\n"}, "from 1 to 2, but 'labels' has 4"),
        (SSD | {"text": DETECTOR.replace("float[batch,1] num", "int32[batch,1] num")}, "reads only float32"),
        ({"text": CLASSES_LAST, "model": {"deepstream": {"network": "classifier"}}}, "batch, classes"),
        ({"labels": "a\nb\n", "model": {"deepstream": {"network": "classifier"}}}, "has 2 names"),
        ({"labels": "\n"}, "holds no labels"),
        ({"model": {"deepstream": {"network": "detector"}}}, "no parser"),
        ({"model": {"deepstream": {"properties": {"a\n[b]": 1}}}}, "cannot be a key"),
    ],
)
def test_what_deepstream_cannot_do_is_refused_before_the_build(tmp_path, case, said):
    with pytest.raises(EngineryError, match=said):
        bundle(tmp_path, "deepstream", **case)
    assert not (tmp_path / "engine").exists()
