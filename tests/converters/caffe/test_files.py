import numpy as np
import pytest

from converters.caffe.caffemodel import read_blobs
from converters.caffe.prototxt import read_prototxt
from converters.errors import EngineryError
from tests.converters.caffe.cases import BVLC, X, conv
from tests.converters.caffe.networks import (
    SOURCE,
    blob_bytes,
    caffemodel,
    data,
    field,
    layer,
    varint,
    write_network,
)
from tests.converters.exports import export

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def read(tmp_path, reader, content):
    (tmp_path / "file").write_bytes(content)
    return reader(tmp_path / "file")


def test_every_spelling_of_the_text_format_reads_alike(tmp_path):
    text = '\ufeff# }\r\na: <b: \'x#\' "\\"y"; c: [1, -2.5e-3f],>\r\na: [{}, {d: ON}]'
    message = read(tmp_path, read_prototxt, text.encode())
    assert [each.line for each in message.named("a")] == [2, 3, 3]
    assert message.block("a").text("b") == 'x#"y'
    assert message.block("a").texts("c") == ["1", "-2.5e-3f"]
    assert str(read(tmp_path, read_prototxt, str(message).encode())) == str(message)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_prototxt_reads_alike_however_it_was_saved(tmp_path, encoding, ending):
    content = f'# 224×224{ending}name: "Größe"{ending}'.encode(encoding)
    assert [(f.value, f.line) for f in read(tmp_path, read_prototxt, content).fields] == [("Größe", 2)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'layer { name: "a" }\nlayer { na', "is truncated at 30 bytes"),
        (b'layer { name: "a', "is truncated"),
        (b'layer {\n name "a" }', "line 2: expected ':' or '{' after 'name'"),
        (b"layer { }\n}", "line 2: expected a field's name"),
        (b"\n\x03net\0\0", "is not a prototxt"),
        (b"\n\x03net\x81\x90", "is not a prototxt"),
        pytest.param(b"a {\n" * 5000, "source.path: file, line 52: .* more than 50 levels", id="deep"),
        pytest.param(b"a: [{" * 5000, "more than 50 levels", id="deep lists"),
        pytest.param(b" " * (17 << 20), "source.path: 'file' is larger than 16 MiB", id="large"),
    ],
)
def test_a_bad_prototxt_is_named(tmp_path, content, cause):
    with pytest.raises(EngineryError, match=cause):
        read(tmp_path, read_prototxt, content)


LEGACY_SHAPE = field(1, 1) + field(2, 1) + field(3, 2) + field(4, 3)
UNPACKED = b"".join(varint(5 << 3 | 5) + value.tobytes() for value in VALUES.ravel())


@pytest.mark.parametrize(
    "content",
    [
        field(100, field(1, b"a") + field(148, b"\xff\xff a fork's own") + field(7, blob_bytes(VALUES))),
        field(100, field(1, b"a") + field(7, LEGACY_SHAPE + field(8, VALUES.astype("<f8").tobytes()))),
        field(2, field(4, b"a") + field(5, 4) + field(6, LEGACY_SHAPE + UNPACKED)),
        field(2, field(1, field(1, b"a") + field(50, LEGACY_SHAPE + field(5, VALUES.tobytes())))),
    ],
    ids=["fork", "doubles", "v1", "v0"],
)
def test_blobs_are_read_from_every_generation(tmp_path, content):
    (blob,) = read(tmp_path, read_blobs, content)["a"]
    assert blob.dtype == np.float32
    np.testing.assert_array_equal(blob.squeeze(), VALUES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (caffemodel({"a": [VALUES], "b": [VALUES]})[:-5], "truncated .* inside layer number 2"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1234\n", "Git LFS pointer"),
        (b"\x89HDF\r\n", "HDF5 snapshot"),
        (field(1, 5000) + field(2, b"net.caffemodel"), "solverstate"),
        (b'name: "a prototxt"\n', "not a .caffemodel"),
    ],
)
def test_a_bad_caffemodel_is_named(tmp_path, content, cause):
    with pytest.raises(EngineryError, match=cause):
        read(tmp_path, read_blobs, content)


def test_weights_of_another_network_are_all_listed(tmp_path):
    chain = [("a", "data", 2), ("b", "a", 2), ("c", "b", 2)]
    write_network(
        tmp_path, X + "".join(conv(f"num_output: {n} kernel_size: 1", bottom=b, top=t) for t, b, n in chain)
    )
    text = X + conv("num_output: 2 kernel_size: 1 bias_term: false", top="a")
    text += conv("num_output: 5 kernel_size: 1", bottom="a", top="b") + conv(
        "num_output: 2 kernel_size: 1", bottom="b"
    )
    (tmp_path / SOURCE["path"]).write_text(text)
    with pytest.raises(EngineryError, match="belong to another network") as raised:
        export(tmp_path, SOURCE)
    assert raised.value.cause.splitlines()[1:] == [
        "  line 2: layer 'a' (Convolution) uses 1 of the file's 2 blobs",
        "  line 3: layer 'b' (Convolution) needs a blob of shape [5, 2, 1, 1], but the file has [2, 2, 1, 1]",
        "  line 4: layer 'out' (Convolution) is not in the file",
    ]


@pytest.mark.parametrize("param", ["", 'param { name: "w" }'])
def test_a_kernel_that_lies_the_other_way_does_not_fit(tmp_path, param):
    text = X + layer("Convolution", param + " convolution_param { num_output: 2 kernel_size: [1, 3] }")
    write_network(tmp_path, text)
    (tmp_path / SOURCE["path"]).write_text(text.replace("[1, 3]", "[3, 1]"))
    with pytest.raises(EngineryError, match=r"shape \[2, 4, 3, 1\], but the file has \[2, 4, 1, 3\]"):
        export(tmp_path, SOURCE)


def test_permissive_sharing_needs_only_as_many_values(tmp_path):
    def twin(kernel, mode, top):
        settings = f"num_output: 2 kernel_size: {kernel} bias_term: false"
        return layer(
            "Convolution", f'param {{ name: "w" {mode} }} convolution_param {{ {settings} }}', top=top
        )

    write_network(tmp_path, X + twin([1, 3], "", "a") + twin([3, 1], "share_mode: PERMISSIVE", "b"))
    assert export(tmp_path, SOURCE).shapes["a"] == ("batch", 2, 7, 4)


def test_weights_that_the_prototxt_has_no_use_for_are_reported(tmp_path):
    first = X + conv("num_output: 2 kernel_size: 1", top="a")
    write_network(tmp_path, first + layer("PReLU", bottom="a"))
    (tmp_path / SOURCE["path"]).write_text(first + layer("ReLU", bottom="a"))
    with pytest.raises(EngineryError, match=r"'out' \(ReLU\) uses 0 of the file's 1 blobs"):
        export(tmp_path, SOURCE)
    (tmp_path / SOURCE["path"]).write_text(first + layer("ReLU", "", "a", "a"))
    assert "holds layers that the prototxt lacks: out." in export(tmp_path, SOURCE).findings.warnings[0]


def test_a_shared_parameter_need_be_stored_only_once(tmp_path):
    inputs = write_network(tmp_path, BVLC["shared_parameters"])
    both = export(tmp_path, SOURCE).run(inputs)["out"]
    weights = tmp_path / SOURCE["weights"]
    once = caffemodel({"a": read_blobs(weights)["out"]})
    weights.write_bytes(once)
    np.testing.assert_array_equal(export(tmp_path, SOURCE).run(inputs)["out"], both)


def test_a_batch_norm_that_never_trained_has_no_statistics(tmp_path):
    inputs = write_network(tmp_path, data(1, 2) + layer("BatchNorm", "batch_norm_param { eps: 4 }"))
    (tmp_path / SOURCE["weights"]).write_bytes(caffemodel({"out": [np.ones(2), np.ones(2), np.zeros(1)]}))
    np.testing.assert_allclose(export(tmp_path, SOURCE).run(inputs)["out"], inputs["data"] / 2)


def test_bilinear_fillers_and_blobs_in_the_prototxt_need_no_weights_file(tmp_path):
    settings = 'num_output: 1 kernel_size: 4 stride: 2 bias_term: false weight_filler { type: "bilinear" }'
    text = data(1, 1, 1, 1) + conv(settings, "Deconvolution", top="up")
    (tmp_path / "net.prototxt").write_text(text + layer("Bias", "blobs { shape { dim: 1 } data: 5 }", "up"))
    exported = export(tmp_path, "net.prototxt")
    ramp = [0.25, 0.75, 0.75, 0.25]
    np.testing.assert_allclose(
        exported.run({"data": np.ones((1, 1, 1, 1), "f")})["out"][0, 0], np.outer(ramp, ramp) + 5
    )
    assert exported.findings.warnings == ["Not in the weights, so made by their fillers: up."]
