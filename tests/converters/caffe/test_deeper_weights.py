import numpy as np
import pytest

from converters.errors import EngineryError
from tests.converters.caffe.networks import SOURCE, blob_bytes, data, field, layer
from tests.converters.exports import export

DENSE = "inner_product_param { num_output: 2 bias_term: false }"


def trained(folder, *layers):
    """A prototxt of the layers a and c, beside the weights of these layers, each a name and a bottom."""
    text = data(1, 2) + layer("InnerProduct", DENSE, top="a") + layer("InnerProduct", DENSE, "a", "c")
    (folder / SOURCE["path"]).write_text(text)
    blob = field(7, blob_bytes(np.eye(2)))
    saved = (field(100, field(1, name) + field(3, bottom) + field(4, name) + blob) for name, bottom in layers)
    (folder / SOURCE["weights"]).write_bytes(field(1, b"net") + b"".join(saved))
    return folder


def test_the_weights_of_a_deeper_network_are_refused_though_they_fill_every_layer(tmp_path):
    trained(tmp_path, (b"a", b"data"), (b"b", b"a"), (b"c", b"b"))
    with pytest.raises(EngineryError, match="deeper network: b lay between"):
        export(tmp_path, SOURCE)
    assert export(tmp_path, SOURCE | {"ignore_weights": "b"}).shapes["c"] == ("batch", 2)


def test_a_head_that_served_in_training_is_left_out(tmp_path):
    trained(tmp_path, (b"a", b"data"), (b"aux", b"a"), (b"c", b"a"), (b"after", b"c"))
    assert export(tmp_path, SOURCE).shapes["c"] == ("batch", 2)
