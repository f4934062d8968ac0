"""Real builds by TensorRT-RTX, which needs no GPU."""

import shutil
import subprocess
import sys

import pytest

from converters.errors import EngineryError
from converters.predictor.cuda import CudaError, Gpu
from targets.build import describe_engine, judge, read_finished_kit
from targets.explain.diagnose import explain
from targets.kit.identity import engine_identity
from targets.platform import Platform
from targets.settings.build import Transport
from tests.targets.kit.boards import build
from tests.targets.kit.graphs import SCATTER, make_kit

pytest.importorskip("tensorrt_rtx")
MIB = 1 << 20


def has_gpu():
    try:
        return bool(Gpu())
    except CudaError:
        return False


def test_an_engine_is_built_and_without_a_gpu_is_not_called_checked(tmp_path):
    kit = make_kit(tmp_path)
    before = sorted(kit.rglob("*"))
    out = build(kit)
    assert sorted(kit.rglob("*")) == before
    assert (out / "model.engine").read_bytes().startswith(b"vtrt")
    facts = describe_engine(out / "engine.json").facts["engine"]
    assert facts["identity"] == engine_identity(kit)
    assert facts["inputs"] == [{"name": "image", "dtype": "float32", "shape": [-1, 3, 8, 8]}]
    (check,) = judge(out / "check.json").checks
    assert has_gpu() or (check.status, check.detail[:28]) == ("not_run", "no GPU to run the engine on:")


def test_a_named_gpu_gets_an_engine_of_its_own(tmp_path):
    def engine(name, capability):
        platform = Platform(builder="rtx", tensorrt=None, compute_capability=capability)
        return (build(make_kit(tmp_path / name, platform)) / "model.engine").read_bytes()

    assert engine("one", "8.6") != engine("other", "8.9")
    with pytest.raises(EngineryError, match=r"not for compute capability 9\.0"):
        engine("hopper", "9.0")


def test_workspace_is_raised_until_the_build_fits(tmp_path):
    out = build(make_kit(tmp_path, text=SCATTER, builder={"workspace": "4MiB"}))
    built = describe_engine(out / "engine.json").measurements["build"]
    assert built["workspaces"][0] == 4 * MIB
    assert built["workspaces"][-2] < built["workspace_needed"] <= built["workspaces"][-1] <= 256 * MIB


def test_workspace_is_not_raised_past_its_limit(tmp_path):
    kit = make_kit(tmp_path, text=SCATTER, builder={"workspace": "4MiB", "workspace_max": "32MiB"})
    with pytest.raises(EngineryError, match="larger workspace than 32 MiB") as raised:
        build(kit)
    assert "workspace_max" in raised.value.fix


# With weights in the graph, the compiler's budget is a little more than the workspace.
WEIGHTED_SCATTER = """
g (float[1,3,512,512] image, int64[1,100,3] places, float[1,100,512] updates) => (float[1,4,512,512] y)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3}> {
    features = Conv <pads = [1,1,1,1]> (image, weight)
    active = Relu (features)
    joined = Concat <axis = 1> (active, features, active, features)
    scattered = ScatterND (joined, places, updates)
    soft = Softmax <axis = 1> (scattered)
    part = Slice (soft, zero, three, one)
    y = Conv <pads = [1,1,1,1]> (part, weight)
}"""


def test_the_compilers_out_of_memory_is_retried_with_what_it_needs(tmp_path):
    kit = make_kit(tmp_path, text=WEIGHTED_SCATTER, builder={"workspace": "1MiB", "workspace_max": "2GiB"})
    log = subprocess.check_output([sys.executable, kit / "build.py"], text=True)
    tried = describe_engine(kit / "result/engine.json").measurements["build"]["workspaces"]
    assert tried[:3] == [MIB, 4 * MIB, 16 * MIB]
    assert explain(log) == []
    (diagnosis,) = explain("Building with".join(log.split("Building with")[:4]))
    assert "OutOfMemory" in log and f"asked for {tried[3] // MIB} MiB" in diagnosis.cause


def test_a_parsers_refusal_is_not_blamed_on_the_driver(tmp_path):
    text = """g (float[1,2] x) => (float[1,2] y)
    <int32[2] bias = {1, 2}, float scale = {0.5}, int32 zero = {0}> {
        wide = DequantizeLinear (bias, scale, zero)  y = Add (x, wide) }"""
    with pytest.raises(EngineryError, match="wants the bias in float") as raised:
        build(make_kit(tmp_path, text=text))
    assert "driver" not in raised.value.cause + raised.value.fix


def test_a_graph_that_the_parser_rejects_names_the_operator(tmp_path):
    text = "g (float[1,4] x) => (float[1,4] y) { [mine] y = custom.Swizzle (x) }"
    with pytest.raises(EngineryError, match=r"(?s)cannot parse the graph.*Swizzle"):
        build(make_kit(tmp_path, text=text))


def test_plugin_libraries_travel_in_the_kit_and_are_loaded(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source = (
        '#include <stdio.h>\n__attribute__((constructor)) void hello() { fputs("plugin here\\n", stderr); }'
    )
    library = tmp_path / "my plugin.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=source.encode(), check=True
    )
    kit = make_kit(tmp_path, builder={"plugin_files": library})
    library.unlink()
    assert b"plugin here" in subprocess.check_output([sys.executable, kit / "build.py"])
    with pytest.raises(EngineryError, match=r"'/no/such\.so' cannot be loaded"):
        build(make_kit(tmp_path / "missing", builder={"plugins": "/no/such.so"}))


def test_a_missing_interpreter_is_named(tmp_path):
    with pytest.raises(EngineryError, match="'/no/python' cannot be started"):
        build(make_kit(tmp_path), Transport(python="/no/python"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A kit that was run by hand, from another folder."""
    kit = make_kit(tmp_path_factory.mktemp("by hand"))
    subprocess.run([sys.executable, kit / "build.py"], check=True, cwd="/")
    return kit


def test_a_finished_kit_gives_the_same_files_as_a_transport(finished, tmp_path):
    findings = read_finished_kit(finished, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["check.json", "engine.json", "model.engine"]
    assert findings.facts["engine"]["identity"] == engine_identity(finished)
    assert "Built" in (finished / "result/build.log").read_text()


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("result/model.engine", lambda old: old[:-9], "not the file that the builder wrote"),
        ("result/engine.json", lambda old: old[:-9], "is damaged"),
        ("result/check.json", lambda old: old.replace(b'"engine": "', b'"engine": "0'), "of another engine"),
        ("model.onnx", lambda old: old + b" ", "'model.onnx' is missing or has changed"),
        ("kit.json", lambda old: b"[]", "not a kit"),
    ],
)
def test_a_changed_kit_is_not_taken_back(finished, tmp_path, name, change, said):
    kit = shutil.copytree(finished, tmp_path / "kit")
    (kit / name).write_bytes(change((kit / name).read_bytes()))
    with pytest.raises(EngineryError, match=said):
        read_finished_kit(kit, tmp_path)


def test_a_kit_whose_check_never_finished_is_not_taken_back(finished, tmp_path):
    kit = shutil.copytree(finished, tmp_path / "kit")
    (kit / "result/check.json").unlink()
    with pytest.raises(EngineryError, match="did not finish"):
        read_finished_kit(kit, tmp_path)


def test_results_of_another_kit_or_none_are_not_taken_back(finished, tmp_path):
    other = make_kit(tmp_path, seed=1)
    with pytest.raises(EngineryError, match="holds no engine"):
        read_finished_kit(other, tmp_path)
    shutil.copytree(finished / "result", other / "result")
    with pytest.raises(EngineryError, match="built by another kit"):
        read_finished_kit(other, tmp_path)
