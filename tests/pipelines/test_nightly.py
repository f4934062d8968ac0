from xml.etree import ElementTree

import pytest
import yaml

import pipelines
from pipelines.nightly.changes import Past, changes_of
from pipelines.plan.planner import make_plan
from pipelines.plan.step_status import StepStatus
from pipelines.report.outcome import Outcome, warn_of_no_speedup
from pipelines.stages.stage import MEMORY
from pipelines.store.store import Store
from tests.pipelines.project import write_model


def night(project, **options):
    report = pipelines.run_nightly(project.request(workers=2), **options)
    return report, [(change.build, change.kind, change.regression) for change in report.changes]


def test_newly_failing_then_still_failing_then_fixed(project):
    project.add("a").add("b", seed=1)
    report, changes = night(project)
    assert report.ok and changes == []

    (project.folder / "a.onnx").write_bytes(b"\x00<b>&")
    report, changes = night(project)
    assert not report.ok and changes == [("a/desktop-fp32", "newly failing", True)]
    suite = ElementTree.parse(project.out / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.find("testcase[@classname='a']/failure").text == report.builds[0].error
    summary = (project.out / "summary.md").read_text()
    assert "newly failing" in summary and "| b/desktop-fp32 | reused |" in summary
    assert "| No. ExportOnnx failed. |" in summary and "| Not yet. " in summary

    report, changes = night(project)
    assert not report.ok and changes == []

    write_model(project.folder / "a.onnx")
    report, changes = night(project)
    assert report.ok and changes == [("a/desktop-fp32", "fixed", False)]


def test_a_regression_fails_every_night_until_it_is_accepted(project, enginery):
    night(project.add())
    write_model(project.folder / "tiny.onnx", width=1024)
    for _ in range(2):
        status, printed = enginery("nightly", *project.options)
        assert status == 1 and "Regression: tiny/desktop-fp32: engine" in printed
        assert "Regression" in ElementTree.parse(project.out / "junit.xml").find(".//failure").text
    task = pipelines.Nightly(config=project.config, out=project.out, store=project.store)
    assert not task.complete()
    assert enginery("nightly", "--accept", *project.options)[0] == 0
    assert task.complete()
    assert night(project)[1] == []


@pytest.mark.parametrize(
    ("figure", "before", "fine", "worse"),
    [
        ("top1", 0.80, 0.75, 0.74),
        ("sqnr_db", 30, 27.5, 26),
        ("latency_ms", 10, 11, 12),
        ("engine_bytes", 100, 50, 111),
    ],
)
def test_each_threshold(project, monkeypatch, figure, before, fine, worse):
    project.add().settings["nightly"] = {"accuracy_drop": 0.05}
    (outcome,) = project.save().built(until="ExportOnnx").builds
    for now, regression in ((fine, False), (worse, True)):
        monkeypatch.setattr(Outcome, "figures", {figure: now})
        assert [change.regression for change in changes_of(outcome, Past(False, {figure: before}))] == [
            regression
        ]


def test_int8_that_is_no_faster_than_fp16_is_flagged(project, monkeypatch):
    """The latencies are made up: no GPU runs here."""
    outcomes = project.add(precision=["fp16", "int8"]).built(until="ExportOnnx").builds
    outcomes[0].verified = True
    for int8, flagged in ((0.9, False), (1.1, True)):
        monkeypatch.setattr(
            Outcome,
            "figures",
            property(lambda o, int8=int8: {"latency_ms": int8 if o.precision == "int8" else 1}),
        )
        warn_of_no_speedup(outcomes)
        assert any("no faster" in warning for warning in outcomes[1].warnings) == flagged


def test_many_configs_run_as_one_matrix_under_luigi(project):
    project.add("a").add("b", seed=1)
    (project.folder / "configs").mkdir()
    for name in "ab":
        config = {"models": {name: {"source": f"../{name}.onnx"}}}
        (project.folder / f"configs/{name}.yaml").write_text(yaml.safe_dump(config))
    status, printed = project.run(
        "luigi", "--module", "pipelines", "Nightly", "--config", "configs", "--store", "store", "--workers", 2
    )
    assert status == 0 and [build["model"] for build in project.report()["builds"]] == ["a", "b"], printed
    assert (project.out / "junit.xml").exists()

    (project.folder / "configs/typo.yaml").write_text("modles: {}")
    report = pipelines.run_nightly(
        pipelines.select(project.folder / "configs", out=project.out, store=project.store)
    )
    assert "typo.yaml:1" in report.error and [build.status for build in report.builds] == ["built", "built"]
    (project.folder / "configs/typo.yaml").unlink()

    both = pipelines.select(
        [project.config, project.folder / "configs"], out=project.out, store=project.store
    )
    assert "both have a model named 'a'" in pipelines.run_nightly(both).error
    assert ElementTree.parse(project.out / "junit.xml").find("testsuite").get("errors") == "1"


def test_tasks_claim_their_device_and_memory(project):
    project.add().target("one", tensorrt="8.5", ssh="me@orin").target("two", tensorrt="8.5", ssh="you@orin")
    project.target("other", tensorrt="8.5", ssh="me@xavier")
    store = Store(str(project.store))
    builds = make_plan(project.request(), store).builds
    desktop, one, two, other = (
        set(b.steps["engine"].task(StepStatus(store), 4096).resources) - {MEMORY} for b in builds
    )
    assert not desktop and one == two != other and len(one) == 1
    # A task that wanted more than the machine has would never be scheduled.
    assert builds[0].steps["export"].task(StepStatus(store), 100).resources == {MEMORY: 100}


@pytest.fixture
def night_with(project, monkeypatch):
    """Runs a night whose figures are made up, and returns its changes."""
    project.add()

    def run(accept=False, **figures):
        monkeypatch.setattr(Outcome, "figures", figures)
        report = pipelines.run_nightly(project.request(until="ExportOnnx"), accept=accept)
        return [(change.text, change.regression) for change in report.changes]

    return run


def test_a_slow_slide_is_measured_from_the_accepted_figure(night_with):
    night_with(top1=1.0)
    assert night_with(top1=0.992) == [("top-1 100.0% → 99.2%", False)]
    assert night_with(top1=0.992) == []
    assert night_with(top1=0.984) == [("top-1 100.0% → 98.4%", True)]
    night_with(top1=0.984, accept=True)
    assert night_with(top1=0.976) == [("top-1 98.4% → 97.6%", False)]


def test_a_fall_after_a_gain_is_a_regression(night_with):
    night_with(top1=0.7)
    night_with(top1=0.9)
    assert night_with(top1=0.71) == [("top-1 90.0% → 71.0%", True)]


def test_a_figure_that_disappears_is_a_regression_until_it_is_accepted(night_with):
    night_with(top1=0.9, sqnr_db=30)
    for _ in range(2):
        assert night_with(sqnr_db=30) == [("top-1 is no longer measured", True)]
    night_with(sqnr_db=30, accept=True)
    assert night_with(sqnr_db=30) == []
