"""The names in the user docs. Programs depend on them, so a row here may grow but never change."""

import inspect
import pkgutil
import re

import pytest

import pipelines
from pipelines.cli import main

FUNCTIONS = {
    "pipelines:select": "config model target precision out store workers scheduler lock until take wait "
    "recheck",
    "pipelines:build": "request",
    "pipelines:run_nightly": "request accept",
    "pipelines:run_release": "version request allow_incomplete",
    "converters.export:export_model": "settings out",
    "converters.cleanup.stage:clean_model": "exported settings out",
    "converters.precision.calibrate:calibrate": "clean settings out",
    "converters.precision.plan:plan_precision": "clean statistics settings scheme out",
    "converters.caffe.layer:caffe_layer": "types block no_effect",
    "targets.prepare:prepare_target": "clean plan settings out exported",
    "targets.kit.write:write_kit": "prepared settings out",
    "targets.build:run_kit": "kit transport out timing_cache engine",
    "targets.build:judge": "check",
    "targets.bundles.stage:write_bundles": "prepared engine settings out",
    "targets.check.report:check_graph": "graph platform options precision batch plugin_ops",
}
RECORDS = {
    "pipelines:Report": "ok error out builds changes regressions release",
    "pipelines:Outcome": "model target precision status folder engine error stages warnings figures verified",
    "pipelines:Stage": "task cached seconds",
}
SELECTION = "config model target precision out store"
RUN = f"{SELECTION} workers scheduler scheduler-url take wait recheck locked lock"
COMMANDS = {
    "init": "config force",
    "build": f"{RUN} until",
    "check": f"{SELECTION} board release tensorrt batch dla plugin-op",
    "run": "out score no-drawing batch size engine plugin white-level on ssh",
    "explain": "help",
    "why": "config target precision store",
    "targets": "config sources",
    "import": SELECTION,
    "nightly": f"{RUN} accept",
    "worker": "store workers scheduler take target idle",
    "release": f"{RUN} allow-incomplete",
    "verify": "rebuild config workers",
    "gc": "store older-than max-size dry-run",
    "schema": "markdown",
}
STAGES = ("ExportOnnx", "CleanOnnx", "Calibrate", "PlanPrecision", "PrepareTarget", "BuildEngine")
TASKS = dict.fromkeys(STAGES, "") | {"Nightly": "accept", "Release": "version allow_incomplete"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_place_and_the_order_of_its_parameters(name):
    documented = FUNCTIONS[name].split()
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(documented)] == documented


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_keeps_its_attributes(name):
    record = pkgutil.resolve_name(name)
    assert set(RECORDS[name].split()) <= {*dir(record), *record.__annotations__}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(COMMANDS[command].split()) <= set(re.findall(r"--([\w-]+)", capsys.readouterr().out))


@pytest.mark.parametrize("name", TASKS)
def test_a_task_keeps_its_name_and_parameters(name):
    task = getattr(pipelines, name)
    assert task.get_task_family() == name
    assert set(f"{SELECTION} recheck locked lock {TASKS[name]}".split()) <= set(task.get_param_names())
