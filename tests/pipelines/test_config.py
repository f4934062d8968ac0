import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from converters.errors import EngineryError
from pipelines.config.compile import compile_config
from pipelines.config.load import load_config
from pipelines.config.reference import markdown_reference, schema_text
from pipelines.request import EXAMPLE

ROOT = Path(__file__).parents[2]
SOUND = """\
models:
  faces:
    source: {path: m.onnx}
    batch: 2
    precision: FP16
    targets: server
    preprocess: {mean: 127, color: BGR}
targets:
  server: {tensorrt: 10.10, workspace: 4GiB}
"""


def write(tmp_path, content):
    path = tmp_path / "c.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def refusal(tmp_path, content):
    with pytest.raises(EngineryError) as raised:
        compile_config(write(tmp_path, content), None, True)
    return str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        SOUND,
        SOUND.encode("utf-8-sig"),
        SOUND.replace("\n", "\r\n"),
        SOUND.encode("utf-16"),
        f"# Größe\n{SOUND}".encode("cp1252"),
        f"---\n{SOUND}...\n",
    ],
    ids=["plain", "bom", "crlf", "utf-16", "cp1252", "markers"],
)
def test_a_config_reads_as_it_was_meant(tmp_path, content):
    config = load_config(write(tmp_path, content))
    model, target = config.models["faces"], config.targets["server"]
    assert (model.precision, model.targets, model.preprocess.mean) == (("fp16",), ("server",), (127,))
    assert (model.batch.min, model.batch.max, model.preprocess.color) == (2, 2, "bgr")
    assert model.source.path == tmp_path / "m.onnx"
    assert (target.tensorrt, target.workspace) == ("10.10", 4 << 30)


def test_names_stay_text_and_free_values_keep_their_types(tmp_path):
    source = "{path: n.py, factory: f, args: {a: 1, b: '1', c: 1e-3, d: [true, no]}}"
    text = f"models:\n  007:\n    source: {source}\n    outputs: [1.10, no]\n"
    model = load_config(write(tmp_path, text)).models["007"]
    assert model.outputs == ("1.10", "no")
    assert model.source.args == {"a": 1, "b": "1", "c": 0.001, "d": [True, "no"]}


def test_anchors_merge_and_targets_have_a_default(tmp_path):
    text = "x-all: &all {batch: 4, precision: fp16}\nmodels:\n  a: {<<: *all, source: a.onnx, batch: 2}\n"
    config = load_config(write(tmp_path, text))
    assert (config.models["a"].batch.max, config.models["a"].precision) == (2, ("fp16",))
    assert config.targets["desktop"].tensorrt == "rtx"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("precision:", "precison:", ["c.yaml:5: models.faces.precison", "Did you mean 'precision'"]),
        ("mean:", "maen:", ["c.yaml:7: models.faces.preprocess.maen", "Did you mean 'mean'"]),
        ("workspace", "workspce", ["c.yaml:9: targets.server.workspce", "Did you mean 'workspace'"]),
        ("FP16", "[fp32, fp61]", ["c.yaml:5: models.faces.precision.1", "Did you mean 'fp16'"]),
        ("FP16", "int9", ["c.yaml:5: models.faces.precision:", "'int8'"]),
        ("FP16", "", ["c.yaml:5", "has no value"]),
        ("targets: server", "targets: servr", ["c.yaml:6: models.faces.targets", "Did you mean 'server'"]),
        ("batch: 2", "batch: two", ["c.yaml:4: models.faces.batch", "'two'"]),
        ("batch: 2", "batch: {min: 4, max: 2}", ["c.yaml:4", "min ≤ opt ≤ max"]),
        (
            "batch: 2",
            "batch: 2\n    batch: 3",
            ["c.yaml:5: models.faces.batch: duplicate key, first on line 4"],
        ),
        ("    source: {path: m.onnx}\n", "", ["c.yaml:2: models.faces.source: this is required"]),
        ("4GiB", "lots", ["c.yaml:9: targets.server.workspace", "4GiB"]),
        (
            "tensorrt: 10.10",
            "board: jetson-orin-nanno",
            ["c.yaml:9: targets.server.board", "'jetson-orin-nano'"],
        ),
        ("    batch", "\tbatch", ["c.yaml:4", "tabs"]),
        ("batch: 2", "batch: !!python/object/apply:os.system [x]", ["c.yaml:4", "not supported"]),
        ("faces:", "../up:", ["c.yaml:2", "becomes a folder"]),
        ("faces:", "'<b>$(x)':", ["c.yaml:2", "becomes a folder"]),
        ("faces:", "release:", ["c.yaml:2", "choose another"]),
        ("models:", "format: 2\nmodels:", ["c.yaml:1: format", "upgrade"]),
        ("10.10,", "10.10, precision: int8,", ["c.yaml:5", "no target builds"]),
    ],
)
def test_an_error_gives_file_line_key_and_the_nearest_name(tmp_path, old, new, words):
    said = refusal(tmp_path, SOUND.replace(old, new))
    assert all(word in said for word in words), said
    assert said.count("c.yaml") == 1, said


def test_all_mistakes_are_told_at_once(tmp_path):
    said = refusal(tmp_path, SOUND.replace("batch", "bach").replace("workspace", "work"))
    assert "c.yaml:4" in said and "c.yaml:9" in said


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("#" * (2 << 20), "larger than 1 MiB"),
        ("models: " + "[" * 30 + "]" * 30, "levels deep"),
        ("models: " + "[" * 100_000, "c.yaml:1"),
        (BOMB, "aliases included"),
        ("a: &a [*a]", "has no anchor"),
        ("", "not a config"),
        (SOUND.replace("batch: ", "batch:\N{NO-BREAK SPACE}"), "non-breaking"),
        (f"```yaml\n{SOUND}```\n", "Remove the ```"),
        ("models: {}", "no model"),
        (b"models: {} # \x81", "c.yaml is not text in UTF-8"),
        (b"models: {}\n\0", "c.yaml:2: this is not text"),
        (f"{SOUND}---\n{SOUND}", "second YAML document"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "content",
)
def test_what_is_past_the_limits_or_no_config_is_refused(tmp_path, content, words):
    assert words in refusal(tmp_path, content)


PIECES = [*b"{}[]:,-&*!|>'\"#\t\n ~", *b"019ax.", 0, 0xFF]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(SOUND)), st.integers(0, 12), st.lists(st.sampled_from(PIECES), max_size=3)
        ),
        max_size=4,
    )
)
def test_any_mangled_config_is_read_or_refused_with_a_message(tmp_path_factory, edits):
    content = bytearray(SOUND.encode())
    for start, length, new in edits:
        content[start : start + length] = new
    try:
        assert compile_config(write(tmp_path_factory.getbasetemp(), bytes(content)), None, True)["models"]
    except EngineryError as error:
        assert "c.yaml" in error.cause


def test_the_published_schema_and_key_tables_are_current():
    assert (ROOT / "configs/schema.json").read_text() == schema_text(), "run `make docs`"
    assert (ROOT / "docs/reference/config-keys.md").read_text() == markdown_reference(), "run `make docs`"
    assert "|  |\n" not in markdown_reference(), "a key has no docstring"


@pytest.mark.parametrize("path", [EXAMPLE, *sorted(ROOT.glob("configs/*.yaml"))], ids=lambda path: path.name)
def test_the_shipped_configs_satisfy_the_reader_and_an_editor(path):
    assert compile_config(path, None, True)["models"]
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(schema_text()))


def test_an_editor_accepts_short_forms_and_flags_unknown_keys():
    schema = json.loads(schema_text())
    jsonschema.validate(yaml.safe_load(SOUND), schema)
    with pytest.raises(jsonschema.ValidationError, match="precison"):
        jsonschema.validate(yaml.safe_load(SOUND.replace("precision", "precison")), schema)


@pytest.mark.parametrize("typed", [r"nets\new\m.onnx", r"'.\nets\new\m.onnx'", r'"nets\\new\\m.onnx"'])
def test_a_path_may_have_backslashes(tmp_path, typed):
    text = f"models:\n  a:\n    source: {{path: {typed}, python: env\\bin\\python}}\n"
    source = load_config(write(tmp_path, text)).models["a"].source
    assert (source.path, source.python) == (tmp_path / "nets/new/m.onnx", str(tmp_path / "env/bin/python"))


def test_a_name_that_really_holds_a_backslash_is_kept(tmp_path):
    (file := tmp_path / "a\\m.onnx").touch()
    assert (
        load_config(write(tmp_path, SOUND.replace("m.onnx", file.name))).models["faces"].source.path == file
    )


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (r'"nets\new.onnx"', r"source.path: in double quotes, YAML reads the \n of this path as an escape"),
        (r'"nets\best.onnx"', r"(found 'nets\x08est.onnx')"),
        (r'"nets\model.onnx"', "In double quotes, a backslash starts an escape"),
        (r'"nets\Users\m.onnx"', "In double quotes, a backslash starts an escape"),
        (r"C:\nets\m.onnx", "on a Windows drive"),
        (r"\\nas\nets\m.onnx", "on a Windows drive or share"),
    ],
)
def test_a_windows_path_that_cannot_be_read_says_why(tmp_path, typed, words):
    said = refusal(tmp_path, SOUND.replace("m.onnx", typed))
    assert "c.yaml:3" in said and words in said, said


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("inputs: {x: {shape: [3, 10000, 10000]}}", "inputs.x.shape [3, 10000, 10000] times a batch of 1"),
        ("inputs: {x: {shape: [3, 224, 224]}}, batch: {max: 4096}", "times a batch of 4096"),
        ("inputs: {x: {shape: [3, side, side]}}, axes: {side: {opt: 8, max: 10000}}", "axes.side"),
        ("batch: 1000000", "batch is 1,000,000, and the limit is 65,536"),
    ],
)
def test_inputs_past_the_limit_are_refused_before_any_stage(tmp_path, keys, words):
    assert words in refusal(tmp_path, f"models: {{a: {{source: m.onnx, {keys}}}}}")


def test_an_interpreter_may_lie_in_a_folder_that_starts_with_a_tilde(tmp_path):
    text = "models: {a: {source: {path: m.onnx, python: ~draft/python}}}\n"
    config = load_config(write(tmp_path, text + "targets: {t: {tensorrt: rtx, python: ~draft/python}}\n"))
    assert config.models["a"].source.python == config.targets["t"].python == str(tmp_path / "~draft/python")
