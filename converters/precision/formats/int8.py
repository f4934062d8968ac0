"""INT8 is symmetric in TensorRT: a tensor's range becomes 127, and weights never use -128."""

from converters.precision.formats.number_format import NumberFormat

INT8 = NumberFormat(
    name="int8",
    element_type="INT8",
    opset=10,
    ir_version=1,
    largest=127,
    lowest=-128,
    per_channel_weights=True,
    forms=("cache", "qdq", "nvdla"),
    round=lambda values: values.round().clip(-127, 127),
    head_sizes=(16, 32, 64),
    most_tokens=512,
)
