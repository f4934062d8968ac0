import shlex

import numpy as np
import pytest
from pydantic import ValidationError

from converters.errors import EngineryError
from converters.settings.precision import Accuracy
from targets.kit.identity import check_identity, engine_identity
from targets.kit.recording import limits_for
from targets.kit.script import files
from targets.kit.script.spec import read_build_spec, read_check_spec
from targets.kit.trtexec import trtexec_line
from targets.settings.build import BuilderOptions, Transport
from tests.targets.kit.graphs import classic, make_kit


def test_kits_repeat_byte_for_byte_in_any_folder(tmp_path):
    first, second = (make_kit(tmp_path / name) for name in ("one", "two"))
    assert files.contents(first) == files.contents(second)
    assert {path.relative_to(first).as_posix() for path in first.rglob("*.*")} == {
        "kit.json",
        *files.contents(first),
    }


def test_identities_follow_only_what_they_stand_for(tmp_path):
    def identities(name, **changes):
        kit = make_kit(tmp_path / name, precision="fp16", **changes)
        return np.array([engine_identity(kit), check_identity(kit)])

    np.save(tmp_path / "data.npy", np.random.default_rng(0).random((5, 3, 8, 8), np.float32))
    base = identities("base")
    assert list(identities("weights", seed=1) == base) == [False, False]
    assert list(identities("option", builder={"tf32": False}) == base) == [False, True]
    assert list(identities("budget", settings={"accuracy": {"sqnr_db": 50}}) == base) == [True, False]
    assert list(identities("data", settings={"data": tmp_path / "data.npy"}) == base) == [True, False]


def test_runs_are_recorded_at_the_smallest_and_the_largest_batch(tmp_path):
    def batches(precision):
        kit = make_kit(tmp_path / precision, precision=precision)
        return [len(np.load(kit / run.outputs["scores"])) for run in read_check_spec(kit).runs]

    assert batches("fp32") == [1, 4]
    assert batches("int8") == [1, 1, 1, 1, 4]


def test_a_graph_that_onnx_runtime_cannot_run_is_recorded_as_uncompared(tmp_path):
    kit = make_kit(tmp_path, text="g (float[1,4] x) => (float[1,4] y) { y = custom.Swizzle (x) }")
    reason = read_check_spec(kit).uncompared
    assert "Swizzle" in reason
    assert str(tmp_path) not in reason


def test_the_budget_sets_the_limits_of_low_precisions_and_only_tightens_fp32s():
    budget = Accuracy(sqnr_db=30, matched_detections=0.99)
    assert (limits_for("int8", budget).sqnr_db, limits_for("int8", budget).matched_share) == (27, 0.89)
    assert limits_for("fp32", budget) == limits_for("fp32", Accuracy())
    assert limits_for("fp32", Accuracy(sqnr_db=60)).sqnr_db == 57


SHAPES = "--minShapes=image:1x3x8x8 --optShapes=image:2x3x8x8 --maxShapes=image:4x3x8x8"
TIMINGS = "--timingCacheFile=timing.cache"
INT8 = {"precision": "int8", "int8": "cache", "layer_precisions": {"pool": "fp32"}}


@pytest.mark.parametrize(
    ("version", "builder", "graph", "flags"),
    [
        (
            "7.2",
            {"tactic_sources": "cublas_lt"},
            INT8,
            f"--explicitBatch {SHAPES} --fp16 --int8 --calib=calibration.cache --workspace=1024 "
            "--tacticSources=-cublas,+cublasLt",
        ),
        (
            "8.2",
            {"workspace": "2GiB", "plugins": "/a b.so"},
            {},
            f"{SHAPES} --workspace=2048 {TIMINGS} '--plugins=/a b.so'",
        ),
        (
            "8.5",
            {"workspace": "1GiB", "tactic_sources": ["cudnn"]},
            INT8,
            f"{SHAPES} --fp16 --int8 --calib=calibration.cache --precisionConstraints=obey "
            f"--layerPrecisions=pool:fp32 --layerOutputTypes=pool:fp32 --memPoolSize=workspace:1024 "
            f"{TIMINGS} --tacticSources=-CUBLAS,-CUBLAS_LT,+CUDNN,-EDGE_MASK_CONVOLUTIONS,-JIT_CONVOLUTIONS",
        ),
        (
            "10.3",
            {"optimization_level": 4, "version_compatible": True, "hardware_compatibility": "ampere_plus"},
            {"precision": "fp16", "typed": True},
            f"{SHAPES} --stronglyTyped {TIMINGS} --builderOptimizationLevel=4 --versionCompatible "
            "--hardwareCompatibilityLevel=ampere+",
        ),
        ("11", {"tf32": False}, {"precision": "int8", "int8": "qdq"}, f"{SHAPES} --noTF32 {TIMINGS}"),
    ],
)
def test_trtexec_line_speaks_the_release(tmp_path, version, builder, graph, flags):
    kit = make_kit(tmp_path, classic(version), builder, **graph)
    line = trtexec_line(read_build_spec(kit))
    assert line == f"trtexec --onnx=model.onnx --saveEngine=model.engine {flags}"
    assert line in (kit / "README.md").read_text()


@pytest.mark.parametrize(
    ("form", "mode", "layers"), [("cache", "obey", "first:fp16"), ("qdq", "prefer", "first:fp16,nms:fp32")]
)
def test_trtexec_line_obeys_beside_a_cache_and_then_leaves_out_nms(tmp_path, form, mode, layers):
    text = """g (float[1,4] x) => (float[1,4] y, int32[1] count) {
        [first] active = Relu (x)
        [nms] y, count = custom.Nms (active)
    }"""
    constraints = {"first": "fp16", "nms": "fp32"}
    kit = make_kit(
        tmp_path, classic("8.5"), text=text, precision="int8", int8=form, layer_precisions=constraints
    )
    words = set(trtexec_line(read_build_spec(kit)).split())
    assert {f"--precisionConstraints={mode}", f"--layerPrecisions={layers}"} <= words
    assert ("may run nms in FP16" in (kit / "README.md").read_text()) == (form == "cache")


def test_trtexec_line_keeps_the_quotes_around_a_tensorflow_name(tmp_path):
    kit = make_kit(
        tmp_path, classic("8.5"), text='g (float[batch,4] "x:0") => (float[batch,4] y) { y = Relu ("x:0") }'
    )
    assert "--minShapes='x:0':1x4" in shlex.split(trtexec_line(read_build_spec(kit)))


@pytest.mark.parametrize(
    ("platform", "builder", "said"),
    [
        (classic("8.5"), {"optimization_level": 4}, r"'optimization_level' needs TensorRT 8\.6"),
        (classic("10.3"), {"hardware_compatibility": "same_compute_capability"}, r"needs TensorRT 10\.9"),
        (
            classic("10.3", shared_memory=True),
            {"hardware_compatibility": "ampere_plus"},
            "no hardware_compat",
        ),
        (classic("11"), {"tactic_sources": "cudnn"}, "no tactic source 'cudnn'"),
        (classic("8.5"), {"plugin_files": "/no/such.so"}, "not a file here"),
    ],
)
def test_a_setting_that_the_release_lacks_is_refused_before_the_board_is_called(
    tmp_path, platform, builder, said
):
    with pytest.raises(EngineryError, match=said):
        make_kit(tmp_path, platform, builder)


@pytest.mark.parametrize(
    "settings", [{"ssh": "-oProxyCommand=x"}, {"ssh": "a b"}, {"docker": "--privileged"}]
)
def test_a_destination_cannot_be_an_option(settings):
    with pytest.raises(ValidationError):
        Transport(**settings)


def test_workspace_cannot_start_above_its_limit():
    with pytest.raises(ValidationError, match="larger than workspace_max"):
        BuilderOptions(workspace="2GiB", workspace_max="1GiB")


def test_only_a_local_interpreter_is_found_from_the_config(tmp_path):
    def python(**settings):
        return Transport.model_validate(settings, context={"folder": tmp_path}).python

    assert python(python="venv/bin/python") == str(tmp_path / "venv/bin/python")
    assert python(python="python3") == "python3"
    assert python(python="venv/bin/python", ssh="orin") == "venv/bin/python"
