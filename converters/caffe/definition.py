"""This module reads a prototxt of any age as the list of layers that Caffe runs in its TEST phase."""

import re
from dataclasses import dataclass
from pathlib import Path

from converters.caffe.prototxt import Field, Message, read_prototxt
from converters.errors import EngineryError

# The other V1 names are the present ones in capitals: INNER_PRODUCT is InnerProduct.
_IRREGULAR = ("AbsVal", "ArgMax", "BNLL", "LRN", "MVN", "ReLU", "PReLU", "TanH")
_V1_TYPES = {name.upper(): name for name in _IRREGULAR}
_V1_TYPES |= {"SOFTMAX_LOSS": "SoftmaxWithLoss", "HDF5_DATA": "HDF5Data", "HDF5_OUTPUT": "HDF5Output"}
_RULE_VALUES = {"phase": "TRAIN|TEST|0|1", "stage": ".*", "not_stage": ".*"}
_RULE_VALUES |= dict.fromkeys(("level", "min_level", "max_level"), r"-?\d+")


@dataclass(frozen=True, eq=False)
class LayerText:
    name: str
    type: str
    line: int
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    body: Message

    def __str__(self) -> str:
        return f"layer '{self.name}' ({self.type})"


@dataclass(frozen=True)
class Definition:
    file: str
    body: Message
    layers: tuple[LayerText, ...]

    def error(self, line: int, cause: str, fix: str) -> EngineryError:
        return EngineryError(f"{self.file}, line {line}: {cause}.", fix)


def read_definition(path: Path) -> Definition:
    body = read_prototxt(path)
    fields = body.named("layer", "layers")
    if not fields:
        solver = body.text("net") or body.text("train_net")
        fix = f"It is a solver. Name its network, '{solver}'." if solver else "Check source.path."
        raise EngineryError(f"'{path.name}' defines no layers.", fix)
    if old := [field for field in fields if field.message.named("layer")]:
        raise EngineryError(
            f"{path.name}, line {old[0].line}: this is Caffe's V0 format, from before 2014.",
            "Upgrade the file with Caffe's upgrade_net_proto_text.",
        )
    for rule in body.blocks("state") + [each.message.block("include", "exclude") for each in fields]:
        _check_rule(rule, path)
    layers = tuple(_layer(field) for field in fields if _runs(field.message, body.block("state")))
    return Definition(path.name, body, layers)


def _check_rule(rule: Message, path: Path) -> None:
    """A misspelt rule would add or drop its layer in silence."""
    for field in rule.fields:
        pattern = _RULE_VALUES.get(field.name)
        if not (pattern and isinstance(field.value, str) and re.fullmatch(pattern, field.value, re.ASCII)):
            raise EngineryError(
                f"{path.name}, line {field.line}: Caffe does not know this '{field.name}' in a phase's rule.",
                "A rule has a phase of TRAIN or TEST, whole levels, and `stage` or `not_stage`.",
            )


def _layer(field: Field) -> LayerText:
    body = field.message
    kind = body.text("type")
    if field.name == "layers":
        kind = _V1_TYPES.get(kind) or "".join(word.capitalize() for word in kind.split("_"))
    bottoms, tops = tuple(body.texts("bottom")), tuple(body.texts("top"))
    return LayerText(body.text("name", "".join(tops[:1])), kind, field.line, bottoms, tops, body)


def _runs(layer: Message, state: Message) -> bool:
    if rules := layer.blocks("include"):
        return any(_meets(rule, state) for rule in rules)
    return not any(_meets(rule, state) for rule in layer.blocks("exclude"))


def _meets(rule: Message, state: Message) -> bool:
    level, stages = int(state.text("level", "0")), set(state.texts("stage"))
    return (
        rule.text("phase", "TEST") in ("TEST", "1")
        and int(rule.text("min_level", str(level))) <= level <= int(rule.text("max_level", str(level)))
        and stages.issuperset(rule.texts("stage"))
        and stages.isdisjoint(rule.texts("not_stage"))
    )
