import argparse
import io

import pytest

from converters.errors import EngineryError
from converters.graph.files import save_graph
from pipelines.commands import check, explain, targets
from tests.targets.check.cases import cases, one


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


def test_targets_lists_the_catalogue_with_a_configs_own_rows(tmp_path, capsys):
    config = tmp_path / "config.yaml"
    (tmp_path / "model.onnx").touch()
    config.write_text(
        "models: {m: {source: model.onnx}}\ntargets: {t: {board: our-camera}}\n"
        "catalogue: {boards: {our-camera: {like: jetson-nano, memory: 3GiB, source: our datasheet}}}\n"
    )
    assert run(targets, "--config", config, "--sources") == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "3 GiB" in rows["our-camera"]
    assert rows["our-camera"].endswith("our datasheet")
    assert "10.3.0" in rows["jetpack-6.2"]
    assert {"nvdla", "rtx", "drive-os-6.0.5"} <= set(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_explain_reads_a_file_or_standard_input(encoding, tmp_path, capsys, monkeypatch):
    log = "[I] start\r\n[E] Reshape_3: reshape would change volume\r\n".encode(encoding)
    (tmp_path / "log").write_bytes(log)
    assert run(explain, tmp_path / "log") == 0
    said = capsys.readouterr().out
    assert said.startswith("Line 2: [E] Reshape_3")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log)))
    assert run(explain) == 0
    assert capsys.readouterr().out == said
    (tmp_path / "log").write_bytes(log + b"\x81")
    assert run(explain, tmp_path / "log") == 0
    assert capsys.readouterr().out == said


@pytest.mark.parametrize("stray", [b"\x81\x8d", b"\xff\xfe\x00", "\u20ac".encode()[:2], b"\x00\x1b\x90"])
def test_explain_reads_a_log_with_stray_bytes(stray, tmp_path, capsys):
    log = b"[I] name: %s\n[E] Reshape_3: reshape would change volume %s\n" % (stray, stray)
    (tmp_path / "log").write_bytes(log)
    assert run(explain, tmp_path / "log") == 0
    assert capsys.readouterr().out.startswith("Line 2: [E] Reshape_3")


def test_explain_says_when_it_does_not_know(tmp_path, capsys):
    (tmp_path / "log").write_bytes(b"\xff\x00 fine\n[E] the frobnicator melted\n")
    assert run(explain, tmp_path / "log") == 1
    assert "doesn't know this error.\n  [E] the frobnicator melted" in capsys.readouterr().out
    with pytest.raises(EngineryError, match="No such file"):
        run(explain, tmp_path / "absent")


def test_explain_quotes_a_line_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    (tmp_path / "log").write_bytes("[E] zo\u00eb: reshape would change volume".encode())
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    assert run(explain, tmp_path / "log") == 0
    assert rb"zo\xeb" in shown.getvalue()


def test_check_prints_node_cause_and_fix_and_sets_the_status(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    save_graph(cases()["layer_normalization"], path)
    assert run(check, path, "--release", "jetpack-5.1") == 1
    assert (
        "error: 'y': TensorRT 8.5.2 has no LayerNormalization.\n  Fix: Use TensorRT 8.6"
        in capsys.readouterr().out
    )
    assert run(check, path, "--release", "jetpack-6.2") == 0
    for options, said in ((["--board", "nvdla"], "reads no ONNX"), (["--target", "orin"], "not for a bare")):
        with pytest.raises(EngineryError, match=said):
            run(check, path, *options)
    path.write_bytes(b"")
    with pytest.raises(EngineryError, match=r"FILE: 'model\.onnx' is empty"):
        run(check, path, "--tensorrt", "rtx")


def test_a_bare_files_plugins_can_be_declared(tmp_path, capsys):
    save_graph(one("a = local.Mine(x)  y = local.Other(a)"), path := tmp_path / "model.onnx")
    assert run(check, path, "--tensorrt", "8.5", "--plugin-op", "Mine") == 1
    said = capsys.readouterr().out
    assert ("local.Mine" in said, "local.Other" in said, "--plugin-op" in said) == (False, True, True)
    assert run(check, path, "--tensorrt", "8.5", "--plugin-op", "Mine,local.Other") == 0
    assert run(check, path, "--tensorrt", "7.0", "--plugin-op", "Mine,Other") == 1


def test_a_config_gets_every_blocker_of_every_target_and_a_verdict(tmp_path, capsys):
    model = one("y = RandomNormalLike (x)", "float[batch,2,4,4] x")
    save_graph(model, tmp_path / "model.onnx")
    (config := tmp_path / "config.yaml").write_text(
        "models: {m: {source: model.onnx}}\n"
        "targets: {new: {tensorrt: '10.3'}, old: {board: jetson-nano, release: jetpack-4.5, dla: 0}}\n"
    )
    places = ("--store", tmp_path / "store", "--out", tmp_path / "out")
    assert run(check, config, "--target", "old", *places) == 1
    said = capsys.readouterr().out
    assert "has no DLA" in said
    assert "has no RandomNormalLike" in said
    assert run(check, config, *places) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("m  ")] == ["fits", "blocked"]
    assert lines[-1] == "1 of 2 builds would fail: m/old-fp32."
    assert run(check, config, "--target", "new", *places) == 0
    assert capsys.readouterr().out.endswith("No blocker on any target.\n")
