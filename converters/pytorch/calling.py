"""This module makes any network a function from named tensors to named tensors."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, Iterator, Mapping, Sequence

import torch

from converters.errors import EngineryError, suggest


def parameters_of(network: Any) -> dict[str, bool]:
    """The named parameters of `forward`, and whether each is required."""
    if isinstance(network, torch.jit.ScriptModule):
        return {each.name: not each.has_default_value() for each in network.forward.schema.arguments[1:]}
    return {
        name: each.default is each.empty
        for name, each in inspect.signature(network.forward).parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }


def bind(inputs: Sequence[str], parameters: Mapping[str, bool]) -> list[str]:
    """The parameter that each input goes to; empty if `forward` names none.

    Inputs go by name. Other names fill the parameters that are left, in order, where that is beyond doubt.
    """
    if not parameters:
        return []
    strangers = [name for name in inputs if name not in parameters]
    required = [name for name, needed in parameters.items() if needed and name not in inputs]
    if len(inputs) == len(strangers) == 1 and not required:
        required = list(parameters)[:1]
    if len(strangers) > len(required):
        name = strangers[len(required)]
        raise EngineryError(
            f"inputs: the network's forward() has no parameter '{name}'.", suggest(name, parameters)
        )
    if len(strangers) < len(required):
        raise EngineryError(
            f"forward() needs {', '.join(required)}, but `inputs` has only {', '.join(inputs)}.",
            "Give each under `inputs`, with its shape.",
        )
    places = dict(zip(strangers, required))
    return [places.get(name, name) for name in inputs]


def named_tensors(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors of a result, by key or field. Positions alone give `output_0`, `output_1` and so on."""
    if torch.is_tensor(value):
        yield "_".join(path if path and not path[0].isdigit() else ("output", *path)), value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, (list, tuple)):
        items = zip(getattr(value, "_fields", range(len(value))), value)
    for key, item in items:
        yield from named_tensors(item, (*path, str(key)))


class Flat(torch.nn.Module):
    """This takes and gives tuples of tensors. After a call, `names` holds those of the outputs."""

    def __init__(self, network: Any, inputs: Sequence[str], outputs: Sequence[str] | None) -> None:
        super().__init__()
        self.model = network
        self.inputs = list(inputs)
        self.keywords = bind(inputs, parameters_of(network))
        self.asked = list(outputs or ())
        self.names: list[str] = []

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        inner: dict[str, Any] = {}
        hooks = [
            module.register_forward_hook(_keeper(inner, name))
            for name, module in self._submodules().items()
            if name in self.asked
        ]
        try:
            named = dict(zip(self.keywords, tensors))
            result = self.model(**named) if named else self.model(*tensors)
        finally:
            for hook in hooks:
                hook.remove()
        own = {f"{name}_out" if name in self.inputs else name: value for name, value in named_tensors(result)}
        chosen = self._chosen(own, inner)
        if not self.names:
            self.names = list(chosen)
        return tuple(chosen.values())

    def _submodules(self) -> dict[str, Any]:
        if not self.asked or isinstance(self.model, torch.jit.ScriptModule):
            return {}
        return {name: module for name, module in self.model.named_modules() if name}

    def _chosen(self, own: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
        if not own:
            raise EngineryError(
                "The network's forward() returns no tensor.", "Return tensors, in a tuple or a dict."
            )
        known = {**inner, **own}
        strangers = [name for name in self.asked if name not in known]
        if not strangers:
            return {name: known[name] for name in self.asked} or own
        nameless = all(name == "output" or name.startswith("output_") for name in own)
        if nameless and len(set(strangers) - set(self.inputs)) == len(self.asked) == len(own):
            return dict(zip(self.asked, own.values()))
        raise EngineryError(
            f"outputs: the network has no output or module '{strangers[0]}'. "
            f"Its own outputs are {', '.join(own)}.",
            suggest(strangers[0], [*own, *self._submodules()])
            + (f" To name its outputs, list {len(own)} new names." if nameless else ""),
        )


def _keeper(results: dict[str, Any], name: str) -> Any:
    def keep(_module: Any, _inputs: Any, result: Any) -> None:
        for _, tensor in list(named_tensors(result))[:1]:
            results[name] = tensor.clone()  # a later in-place operation must not change it

    return keep
