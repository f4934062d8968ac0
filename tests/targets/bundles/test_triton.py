"""Every config is read back with Triton's own schema."""

import pytest
from google.protobuf import text_format

from converters.errors import EngineryError
from tests.targets.bundles.bundling import DETECTOR, bundle
from tests.targets.kit.graphs import classic

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")


def config_of(folder):
    return text_format.Parse((folder / "faces/config.pbtxt").read_text(), schema.ModelConfig())


def test_a_classifier_is_batched_by_the_server(tmp_path):
    options = {"triton": {"version": 3, "instances": 2, "queue_delay_us": 100}}
    folder, warnings = bundle(tmp_path, "triton", labels="a\nb\nc\nd", model=options)
    config = config_of(folder)
    assert (config.name, config.platform, config.max_batch_size) == ("faces", "tensorrt_plan", 4)
    assert [(t.name, t.data_type, t.dims) for t in (*config.input, *config.output)] == [
        ("image", schema.TYPE_FP32, [3, 8, 8]),
        ("scores", schema.TYPE_FP32, [4]),
    ]
    assert (config.instance_group[0].count, config.dynamic_batching.max_queue_delay_microseconds) == (2, 100)
    assert (folder / "faces" / config.output[0].label_filename).read_text() == "a\nb\nc\nd\n"
    assert (folder / "faces/3/model.plan").read_bytes() == b"the engine"
    assert not warnings


def test_one_number_a_sample_is_reshaped(tmp_path):
    count = config_of(bundle(tmp_path, "triton", text=DETECTOR.replace("[batch,1]", "[batch]"))[0]).output[3]
    assert (count.name, count.dims, count.HasField("reshape"), count.reshape.shape) == (
        "num_detections",
        [1],
        True,
        [],
    )


@pytest.mark.parametrize(
    ("case", "first"), [({"batch": 2}, 2), ({"batch": {"min": 2, "max": 4}}, -1), ({"dla": 1}, 4)]
)
def test_an_engine_that_cannot_take_every_batch_gives_its_whole_shape(tmp_path, case, first):
    config = config_of(bundle(tmp_path, "triton", **case)[0])
    assert (config.max_batch_size, config.input[0].dims) == (0, [first, 3, 8, 8])
    assert not config.HasField("dynamic_batching")
    assert [device.device_id for device in config.instance_group[0].secondary_devices] == [1] * (
        "dla" in case
    )


@pytest.mark.parametrize(("version", "kind"), [("8.6", "TYPE_INT32"), ("10.3", "TYPE_INT64")])
def test_types_are_the_engine_s_and_names_stay_text(tmp_path, version, kind):
    name = 'ids:0 "é" } \\'
    text = "g (int64[batch,7] ids) => (float[batch,found] y) { y = custom.F (ids) }"
    config = config_of(bundle(tmp_path, "triton", classic(version), text=text, picture={"name": name})[0])
    assert (config.input[0].name, schema.DataType.Name(config.input[0].data_type)) == (name, kind)
    assert config.output[0].dims == [-1]


@pytest.mark.parametrize(
    ("version", "output", "said"),
    [
        ("8.5", "float[batch,found]", "depends on the data"),
        ("10.0", "bfloat16[batch,2]", "has no bfloat16"),
        ("10.3", "float", "no axis"),
        ("9.2", "float[batch,2]", "cannot load a TensorRT 9.2"),
    ],
)
def test_what_the_backend_cannot_bind_is_refused(tmp_path, version, output, said):
    with pytest.raises(EngineryError, match=said):
        text = f"g (float[batch,7] x) => ({output} y) {{ y = custom.F (x) }}"
        bundle(tmp_path, "triton", classic(version), text=text, picture={})


def test_a_server_with_no_option_for_plugins_preloads_them(tmp_path):
    folder, _ = bundle(tmp_path, "triton", classic("8.2"), builder={"plugins": "/opt/mine.so"})
    assert "with LD_PRELOAD=/opt/mine.so\n" in (folder / "faces/config.pbtxt").read_text()


def test_the_server_s_options_are_told(tmp_path):
    (tmp_path / "mine.so").write_bytes(b"library")
    builder = {"plugin_files": tmp_path / "mine.so", "version_compatible": True}
    folder, _ = bundle(tmp_path, "triton", classic("10.3"), builder=builder)
    text = (folder / "faces/config.pbtxt").read_text()
    assert 'plugins="<repository>/faces/mine.so"' in text
    assert "version-compatible=true" in text
    assert (folder / config_of(folder).name / "mine.so").exists()
