import pytest

from converters.graph.files import save_graph
from targets.check.blocker import errors_among
from targets.check.report import check_graph
from targets.settings.graph import GraphOptions
from tests.targets.check.cases import one
from tests.targets.graphs import platform

UNTIL_LARGE = "peak = ReduceMax <keepdims=0> (t)  more = Less(peak, limit)"


@pytest.mark.parametrize(
    ("condition", "release", "refused"),
    [(UNTIL_LARGE, "7.2", True), (UNTIL_LARGE, "8.0", False), ("more = Identity(go)", "7.2", False)],
)
def test_tensorrt_7_would_run_on_past_a_loop_s_condition(condition, release, refused, tmp_path):
    model = one(
        f"""y = Loop(most, yes, x) <body = body (int64 i, bool go, float[] s) => (bool more, float[] t) {{
            t = Add(s, s)  {condition} }}>""",
        "float[2,4] x",
        constants="int64 most = {9}, bool yes = {1}, float limit = {10}",
    )
    save_graph(model, tmp_path / "m.onnx")
    blockers = check_graph(tmp_path / "m.onnx", platform(release), GraphOptions(), "fp32", None)
    assert ["would run on" in blocker.cause for blocker in errors_among(blockers)] == [True] * refused
