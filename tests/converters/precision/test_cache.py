import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from converters.cleanup.stage import clean_model
from converters.data.dataset import open_samples
from converters.errors import EngineryError
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.precision.quantization.cache import cache_text, header, read_cache, write_cache
from converters.settings.cleanup import CleanSettings
from targets.nvdla.table import nvdla_table
from tests.converters.caffe.face_network import INPUT, write_face_network
from tests.converters.exports import export
from tests.converters.precision.networks import Net, Planned, inputs, residual, run, saved


def written(folder, ranges):
    (folder / "own.cache").write_text(write_cache(ranges, (8, 2)))
    return folder / "own.cache"


@pytest.fixture(scope="module")
def minmax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minmax")
    return Planned(residual(folder), saved(folder, inputs(20)), "cache", method="minmax")


def test_headers_spell_each_release_as_tensorrt_does():
    versions = [(7, 1, 3), (8, 5, 3), (8, 6), (8, 6, 11), (10, 3, 0), (10, 13)]
    assert [header(version).split("-")[1] for version in versions] == [
        "7103",
        "8503",
        "8600",
        "8611",
        "100300",
        "101300",
    ]


def test_a_minmax_cache_holds_each_peak_over_127(minmax):
    first, *lines = cache_text(load_graph(minmax.clean), minmax.plan, (8, 5, 3)).splitlines()
    scales = {line[:-10]: struct.unpack(">f", bytes.fromhex(line[-8:]))[0] for line in lines}
    assert first == "TRT-8503-EntropyCalibration2" and all(line[-10:-8] == ": " for line in lines)
    for name, truth in run(minmax.clean, inputs(20), "stem_pool", "first_relu", "joined_relu").items():
        assert scales[name] == pytest.approx(truth.max() / 127, rel=1e-4)
    assert scales["stem"] == scales["stem_relu"] == scales["stem_pool"]


def test_your_own_cache_needs_no_data_and_comes_back_as_it_was(minmax, tmp_path):
    text = cache_text(load_graph(minmax.clean), minmax.plan, (8, 5))
    (tmp_path / "own.cache").write_bytes(text.replace("\n", "\r", 1).replace("\n", "\r\n").encode("utf-16"))
    planned = Planned(minmax.clean, None, "cache", cache=tmp_path / "own.cache")
    assert cache_text(load_graph(minmax.clean), planned.plan, (8, 5)) == text
    assert (planned.facts["method"], planned.check.status) == ("cache", "not_run")
    explicit = Planned(minmax.clean, None, "qdq", cache=tmp_path / "own.cache").applied()[0]
    np.testing.assert_allclose(run(explicit, inputs(4)), run(minmax.clean, inputs(4)), atol=0.5)


def test_a_gap_stays_in_float_or_is_filled_from_data(minmax, tmp_path):
    ranges = {name: limit for name, limit in minmax.plan.ranges.items() if name != "first_relu"}
    cache = written(tmp_path, ranges | {"stranger": 1.0})
    alone = Planned(minmax.clean, None, "cache", cache=cache)
    assert "second_layer" in alone.facts["kept_in_float"] and "'stranger'" in alone.findings.warnings[0]
    filled = Planned(minmax.clean, saved(tmp_path, inputs()), "cache", cache=cache)
    assert filled.facts["int8_share"] > 0.99 and filled.check.status == "passed"


def test_another_graphs_cache_and_a_useless_one_are_refused(minmax, tmp_path):
    with pytest.raises(EngineryError, match="is not for this graph"):
        Planned(minmax.clean, None, "cache", cache=written(tmp_path, {"images": 1.0, "conv": 2.0}))
    crushed = written(tmp_path, dict.fromkeys(minmax.plan.ranges, 0.01))
    with pytest.raises(EngineryError, match="SQNR is"):
        Planned(minmax.clean, saved(tmp_path, inputs()), "cache", cache=crushed)


def test_a_cache_from_before_fusion_gives_a_conv_its_batchnorms_scale(tmp_path, minmax):
    clean = residual(tmp_path)
    interface = Interface.beside(clean)
    interface.model_copy(update={"layers": {"second": "second", "second_bn": "second"}}).write_beside(clean)
    cache = written(tmp_path, minmax.plan.ranges | {"second": 900.0, "second_bn": 7.0})
    assert Planned(clean, None, "cache", cache=cache).plan.ranges["second"] == pytest.approx(7)
    # Caffe's parser names the BatchNorm's blob, and the Conv's blob is called as its layer is.
    interface.model_copy(update={"layers": {"conv": "second", "bn": "second"}}).write_beside(clean)
    cache = written(tmp_path, minmax.plan.ranges | {"conv": 900.0, "second": 7.0})
    assert Planned(clean, None, "cache", cache=cache).plan.ranges["second"] == pytest.approx(7)


def test_folding_moves_the_inputs_scale_and_a_collapse_shows_without_data(tmp_path):
    net = Net()
    source = net.save(tmp_path, net.conv("only", net.x, 3, 4, relu=False))
    (tmp_path / "clean").mkdir()
    settings = CleanSettings(preprocess={"std": 255, "fold": True})
    clean_model(export(tmp_path, source).graph, settings, tmp_path / "clean")
    clean = tmp_path / "clean/clean.onnx"
    planned = Planned(clean, None, "cache", cache=written(tmp_path, {"x": 1.0, "only": 5.0}))
    assert (planned.facts["int8_share"], planned.findings.warnings) == (1, [])
    assert planned.plan.ranges["x"] == 255
    with pytest.raises(EngineryError, match="on generated inputs"):
        Planned(clean, None, "cache", cache=written(tmp_path, {"x": 0.01, "only": 5.0}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        ("TRT-8503-X\n", "no scales"),
        ("TRT-8503-X\na: 3f800000\nb 3f800000\n", "line 3"),
        ("TRT-8503-X\na: 7fc00000\n", "is nan"),
        ("TRT-8503-X\na: bf800000\n", "is -1"),
        ("TRT-8503-X\na: 0\nb: 3c01", "line 3: the scale of 'b' is cut short"),
    ],
)
def test_a_damaged_cache_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "bad.cache").write_text(text)
    with pytest.raises(EngineryError, match=message):
        read_cache(tmp_path / "bad.cache")


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.dictionaries(NAMES, st.floats(1e-20, 1e20), min_size=1), st.binary(max_size=20), st.integers(0, 99))
def test_any_names_survive_and_any_damage_is_a_clean_error(tmp_path_factory, ranges, junk, place):
    path, content = tmp_path_factory.getbasetemp() / "property.cache", write_cache(ranges, (10, 3)).encode()
    path.write_bytes(content)
    assert read_cache(path) == pytest.approx(ranges, rel=1e-6)
    path.write_bytes(content[:place] + junk + content[place + 1 :])
    try:
        assert all(0 <= limit < np.inf for limit in read_cache(path).values())
    except EngineryError as error:
        assert "property.cache" in error.cause


def test_nvidias_caches_are_read_as_its_own_converter_reads_them(corpus):
    ranges = read_cache(corpus / "caches/nvdla_resnet50.txt")
    table = json.loads((corpus / "caches/nvdla_resnet50.json").read_text())
    assert ranges["data"] / 127 == pytest.approx(table["data"]["scale"])
    assert "/model.0/act/Mul_output_0" in read_cache(corpus / "caches/cudla_yolov5_trt8600.cache")


def test_three_images_give_nvdla_a_scale_for_every_caffe_layer_fused_or_not(tmp_path):
    for folder in ("source", "clean", "images"):
        (tmp_path / folder).mkdir()
    write_face_network(tmp_path / "source")
    files = {"path": tmp_path / "source/deploy.prototxt", "weights": tmp_path / "source/weights.caffemodel"}
    exported = export(tmp_path, files).graph
    clean_model(exported, CleanSettings(preprocess={"mean": 127.5, "std": 128}), tmp_path / "clean")
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{seed}.png")
    planned = Planned(
        tmp_path / "clean/clean.onnx", tmp_path / "images", "nvdla", method="minmax", tune_weights=True
    )
    assert not planned.plan.tuned and not planned.plan.in_float
    table = nvdla_table(planned.plan, planned.interface, exported, tmp_path / "images")
    source = Interface.beside(exported).layers
    assert set(table) == {INPUT, *source}
    assert all(entry["scale"] > 0 and entry["offset"] == 0 for entry in table.values())

    homes = list(planned.interface.layers.values())
    with pytest.raises(EngineryError, match=r"gives none for \d+, such as 'conv1'"):
        nvdla_table(planned.plan, planned.interface, exported, None)
    fused = next(
        layer
        for layer, tensor in planned.interface.layers.items()
        if homes.count(tensor) > 1 and tensor != INPUT
    )
    with open_samples(tmp_path / "images", planned.interface) as samples:
        pictures = [sample.read()[INPUT][None] for sample in samples]
    truth = max(np.abs(run(exported, picture, source[fused])[source[fused]]).max() for picture in pictures)
    assert table[fused]["scale"] == pytest.approx(truth / 127, rel=1e-3)
    assert table[fused]["scale"] != pytest.approx(
        planned.plan.ranges[planned.interface.layers[fused]] / 127, rel=1e-2
    )
