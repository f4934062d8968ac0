"""The builder's paths for classic TensorRT and for a GPU, against the fakes in fake/."""

import subprocess
from pathlib import Path

import pytest

from converters.errors import EngineryError
from targets.build import describe_engine, judge
from targets.kit.script.timings import without_myelin
from targets.lowering.operators import own_nms
from tests.targets.kit.boards import FakeBoard, build
from tests.targets.kit.graphs import CNN, classic, make_kit

CACHE = "TRT-8500-EntropyCalibration2\nimage: 3c010a14\nfeatures: 3d010a14\nactive: 3d010a14\n"
INT8 = {"precision": "int8", "int8": "cache", "cache": CACHE}
MIB = 1 << 20


@pytest.mark.parametrize(
    ("release", "header", "strictness"),
    [
        ("7.0", "TRT-7003", "STRICT_TYPES"),
        ("8.0", "TRT-8003", "STRICT_TYPES"),
        ("8.4", "TRT-8403", "OBEY_PRECISION_CONSTRAINTS"),
        ("10.3.0", "TRT-100300", "OBEY_PRECISION_CONSTRAINTS"),
    ],
)
def test_int8_engine_is_built_checked_and_measured(tmp_path, release, header, strictness):
    board = FakeBoard(tmp_path, release)
    kit = make_kit(tmp_path, classic(release), layer_precisions={"pool": "fp32", "flat": "fp16"}, **INT8)
    found = judge(build(kit, board.transport()) / "check.json")

    (asked,) = board.builds
    assert asked["flags"] == ["FP16", "INT8", strictness]
    assert asked["cache"] == CACHE.replace("TRT-8500", header)
    assert asked["optimization_profile"] == {"image": [[1, 3, 8, 8], [2, 3, 8, 8], [4, 3, 8, 8]]}
    # The parser's helper layer is kept with its node; a network output keeps its declared type.
    kept = {"pool": ["FLOAT", "FLOAT"], "(Unnamed Layer* 2) [Shuffle]": ["FLOAT", "FLOAT"], "flat": ["HALF"]}
    assert asked["kept"] == kept
    measured = found.measurements
    assert found.checks[0].status == "passed"
    assert measured["agreement"]["sqnr_db"] > 100
    assert 0 < measured["latency_ms"]["median"] <= measured["latency_ms"]["p99"]
    assert measured["throughput"] > 0
    assert (measured["batch"], measured["memory"]["activations"]) == (2, 4096)
    assert measured["layer_precisions"] == {"fp16": 1}
    assert measured["layers"][0]["name"] == ("conv + relu" if release in ("7.0", "8.0") else "inspected")
    assert "No layer of this INT8 engine" in found.warnings[0]
    assert measured["device"]["name"] == "Fake GPU"


@pytest.mark.parametrize(("release", "network_flags"), [("10.9.0.34", 1), ("11.0.0.114", 0)])
def test_typed_graph_gets_no_precision_flags_but_every_option(tmp_path, release, network_flags):
    board = FakeBoard(tmp_path, release)
    options = {"optimization_level": 5, "version_compatible": True, "tactic_sources": [], "tf32": False}
    options["hardware_compatibility"] = "same_compute_capability"
    kit = make_kit(tmp_path, classic(release[:4]), options, precision="fp16", typed=True)
    assert judge(build(kit, board.transport()) / "check.json").checks[0].status == "passed"
    (asked,) = board.builds
    assert (asked["network_flags"], asked["flags"]) == (network_flags, ["no TF32", "VERSION_COMPATIBLE"])
    assert (asked["builder_optimization_level"], asked["tactic_sources"]) == (5, 0)
    assert "hardware_compatibility_level" in asked


@pytest.mark.parametrize(
    ("world", "cache", "said"),
    [
        ({"cache": "rejected"}, CACHE, "rejected calibration.cache and asked for data"),
        ({"cache": "unread"}, CACHE, "without reading calibration.cache"),
        ({}, "TRT-8500-EntropyCalibration2\nother: 3c010a14\n", "names no tensor"),
    ],
)
def test_an_ignored_cache_fails_the_build(tmp_path, world, cache, said):
    board = FakeBoard(tmp_path, **world)
    with pytest.raises(EngineryError, match=said):
        build(make_kit(tmp_path, classic("8.5"), **INT8 | {"cache": cache}), board.transport())
    assert not any(asked.get("batch") for asked in board.builds)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("platform", "said"),
    [
        (classic("10.3"), r"names TensorRT 10\.3, but .* has 8\.5\.3\.1"),
        (classic("8.5.2"), r"names TensorRT 8\.5\.2"),
        (classic("8.5", compute_capability="7.2"), r"compute capability 7\.2, but this is Fake GPU \(8\.7\)"),
    ],
)
def test_another_tensorrt_or_gpu_is_refused(tmp_path, platform, said):
    with pytest.raises(EngineryError, match=said):
        build(make_kit(tmp_path, platform), FakeBoard(tmp_path).transport())


@pytest.mark.parametrize("release", ["7.2", "8.5"])
def test_workspace_grows_to_the_size_that_was_requested(tmp_path, release):
    board = FakeBoard(tmp_path, release, workspace=110933120)
    out = build(make_kit(tmp_path, classic(release), {"workspace": "16MiB"}), board.transport())
    assert describe_engine(out / "engine.json").measurements["build"]["workspaces"] == [16 * MIB, 106 * MIB]


def test_timing_cache_survives_a_failed_build_and_serves_the_next(tmp_path):
    board = FakeBoard(tmp_path, workspace=110933120)
    kit = make_kit(tmp_path, classic("8.5"), {"workspace_max": "64MiB"})
    (tmp_path / "timing.cache").write_bytes(b"of another device")
    with pytest.raises(EngineryError, match=r"larger workspace than 64 MiB.*asked for 105\.79"):
        build(kit, board.transport())
    assert (tmp_path / "timing.cache").read_bytes() == b"t"

    board.set()
    out = build(kit, board.transport())
    assert describe_engine(out / "engine.json").measurements["build"]["timing_cache_used"]
    assert (tmp_path / "timing.cache").read_bytes() == b"tt"


def test_a_cache_that_tensorrt_8_wrote_and_cannot_read_is_used_without_its_last_part(tmp_path):
    """TensorRT 8.5.3 wrote the file, and accepts one that is cut in this way."""
    written = Path(__file__).with_name("tensorrt_8.5.timing.cache").read_bytes()
    (tmp_path / "timing.cache").write_bytes(written)
    out = build(make_kit(tmp_path, classic("8.5")), FakeBoard(tmp_path).transport())
    assert describe_engine(out / "engine.json").measurements["build"]["timing_cache_used"]
    used, myelin = (tmp_path / "timing.cache").read_bytes()[:-1], written.index(b"file_format_version")
    assert len(used) == myelin and int.from_bytes(used[16:24], "little") == myelin - 24
    assert used[:16] + used[24:-26] == written[:16] + written[24 : myelin - 26]
    assert used[-26:] == bytes.fromhex("08800100" + "00" * 8 + "018003800100" + "00" * 8)


@pytest.mark.parametrize("content", [b"", b"ptrt", b"file_format_version=1", b"ptrt file_format_version=1"])
def test_a_cache_of_another_layout_is_not_cut(content):
    assert without_myelin(content) == content


IN_OWN_NMS = f"{own_nms.PREFIX}/Relu"
OWN_NMS = CNN.replace("[relu]", f'["{IN_OWN_NMS}"]')


@pytest.mark.parametrize(
    ("release", "types", "selected"),
    [
        ("8.5", {}, {"conv": [0, 1, 2], "{ForeignNode[a...b]}": [2]}),
        ("8.5", {"pool": "LayerType.LOOP_OUTPUT"}, None),
        ("10.3.0", {}, None),
    ],
)
def test_only_8_5_needs_a_selector_to_hold_a_models_own_nms_in_fp32(tmp_path, release, types, selected):
    board, prepared = FakeBoard(tmp_path, release, layer_types=types), {IN_OWN_NMS: "fp32"}
    kit = make_kit(tmp_path, classic(release), text=OWN_NMS, precision="fp16", layer_precisions=prepared)
    build(kit, board.transport())
    assert [each.get("selected") for each in board.builds] == [selected]


def test_where_8_5_fails_on_dynamic_shapes_the_error_asks_for_one_batch_size(tmp_path):
    board, prepared = FakeBoard(tmp_path, fails_on_dynamic_shapes=True), {IN_OWN_NMS: "fp32"}
    kit = make_kit(tmp_path, classic("8.5"), text=OWN_NMS, precision="fp16", layer_precisions=prepared)
    with pytest.raises(EngineryError) as raised:
        build(kit, board.transport())
    assert "Give `batch` one size" in raised.value.fix


@pytest.mark.parametrize(("before", "is_held"), [("fp32", True), ("fp16", False)])
def test_a_topk_sorts_in_fp32_what_was_computed_in_fp32(tmp_path, before, is_held):
    board = FakeBoard(tmp_path, "10.3.0", layer_types={"relu": "LayerType.TOPK"})
    kit = make_kit(tmp_path, classic("10.3"), precision="fp16", layer_precisions={"conv": before})
    build(kit, board.transport())
    assert board.builds[0]["kept"].get("relu") == (["FLOAT", "FLOAT"] if is_held else None)


def test_a_build_that_is_stopped_keeps_its_timings_and_says_how_far_it_was(tmp_path, capsys):
    board = FakeBoard(tmp_path, "10.3.0", slow_layers=2, crash="build")
    with pytest.raises(EngineryError, match="SIGSEGV"):
        build(make_kit(tmp_path, classic("10.3")), board.transport())
    assert (tmp_path / "timing.cache").read_bytes() == b"tt"
    assert "Timing the kernels of layer 2 of 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("8.5", ["PREFER_PRECISION_CONSTRAINTS", "ENABLE_TACTIC_HEURISTIC"]),
        ("10.3.0", ["OBEY_PRECISION_CONSTRAINTS"]),
    ],
)
def test_only_tensorrt_8_needs_flags_for_qdq_with_constraints_and_for_a_short_search(
    tmp_path, release, flags
):
    board, prepared = FakeBoard(tmp_path, release), {"int8": "qdq", "layer_precisions": {"pool": "fp32"}}
    kit = make_kit(tmp_path, classic(release), {"optimization_level": 2}, precision="int8", **prepared)
    build(kit, board.transport())
    assert board.builds[0]["flags"] == ["FP16", "INT8", *flags]


def test_float_layers_beside_a_cache_must_be_obeyed_even_if_none_needs_fp32(tmp_path):
    """With preferences, TensorRT 8.5 quantizes them if they have scales, and else can fail."""
    board, cache = FakeBoard(tmp_path), "TRT-8503-EntropyCalibration2\nfeatures: 3c010204\n"
    prepared = {"int8": "cache", "cache": cache, "layer_precisions": {"conv": "fp16"}}
    build(make_kit(tmp_path, classic("8.5"), precision="int8", **prepared), board.transport())
    assert board.builds[0]["flags"] == ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"]


def test_a_plugin_is_held_by_its_outputs_and_a_constraint_that_cannot_be_met_is_a_warning(tmp_path):
    board = FakeBoard(tmp_path, layer_types={"relu": "LayerType.PLUGIN_V2"}, disobeys=True)
    kit = make_kit(tmp_path, classic("8.5"), precision="fp16", layer_precisions={"relu": "fp32"})
    (warning,) = describe_engine(build(kit, board.transport()) / "engine.json").warnings
    assert "could not keep every chosen layer" in warning
    _, second = board.builds
    assert second["kept"] == {"relu": [None, "FLOAT"]}
    assert second["flags"][-2:] == ["no OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"]


def test_dla_gets_one_shape_and_layers_that_left_it_are_named(tmp_path):
    board = FakeBoard(tmp_path)
    out = build(make_kit(tmp_path, classic("8.5"), precision="fp16", dla=1), board.transport())
    (asked,) = board.builds
    assert (asked["DLA_core"], asked["flags"]) == (1, ["FP16", "GPU_FALLBACK"])
    assert asked["optimization_profile"] == {"image": [[4, 3, 8, 8]] * 3}
    assert judge(out / "check.json").warnings == ["1 layer(s) left the DLA and run on the GPU: pool"]


@pytest.mark.parametrize(
    ("world", "said"),
    [
        ({"fault": "first sample for all"}, r"'scores' at shape \[4, 4\] has an SQNR of"),
        ({"fault": "writes nothing"}, "NaN or infinity"),
        ({"crash": "run"}, "killed by SIGSEGV"),
    ],
)
def test_a_wrong_engine_comes_back_with_a_failed_check(tmp_path, world, said):
    out = build(make_kit(tmp_path, classic("8.5")), FakeBoard(tmp_path, **world).transport())
    assert (out / "model.engine").exists()
    with pytest.raises(EngineryError, match=said) as raised:
        judge(out / "check.json")
    assert raised.value.findings.checks[0].status == "failed"


def test_an_engine_is_checked_again_without_being_built_again(tmp_path):
    board = FakeBoard(tmp_path)
    kit = make_kit(tmp_path, classic("8.5"))
    engine = build(kit, board.transport()) / "model.engine"
    again = build(kit, board.transport(), out="again", engine=engine)
    assert [path.name for path in again.iterdir()] == ["check.json"]
    assert judge(again / "check.json").checks[0].status == "passed"
    assert len(board.builds) == 1

    engine.write_bytes(b"not an engine")
    with pytest.raises(EngineryError, match="cannot load the engine"):
        judge(build(kit, board.transport(), out="damaged", engine=engine) / "check.json")


def test_a_crash_in_the_builder_is_an_error_with_its_signal(tmp_path):
    with pytest.raises(EngineryError, match="killed by SIGSEGV"):
        build(make_kit(tmp_path, classic("8.5")), FakeBoard(tmp_path, crash="build").transport())


def test_tensorrt_11_adjusts_the_graph_for_the_dla(tmp_path):
    kit = make_kit(tmp_path, classic("11.4"), precision="fp16", dla=0)
    log = subprocess.check_output([FakeBoard(tmp_path, "11.4.0.106").python, kit / "build.py"], text=True)
    assert "parser flag ADJUST_FOR_DLA" in log
    assert "--adjustForDLA" in (kit / "README.md").read_text()


def test_thor_is_taken_under_either_of_its_numbers(tmp_path):
    kit = make_kit(tmp_path, classic("8.5", compute_capability="10.1"))
    assert (build(kit, FakeBoard(tmp_path, compute_capability="11.0").transport()) / "model.engine").exists()
