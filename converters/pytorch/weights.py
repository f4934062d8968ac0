"""This module finds a network's weights in a checkpoint, and refuses those of another network."""

from __future__ import annotations

import collections
import fnmatch
from typing import Any, Dict, Iterator, Mapping, Sequence

import torch
from torch.nn.parameter import is_lazy

from converters.errors import EngineryError, first_few, suggest

State = Dict[str, Any]

_USUAL_KEYS = ("", "state_dict", "model_state_dict", "model", "net")
# DataParallel and torch.compile add these to every name below them.
_WRAPPERS = ("module", "_orig_mod")


def load_weights(
    network: torch.nn.Module, checkpoint: Any, file: str, key: str | None, ignored: Sequence[str]
) -> list[str]:
    """Fills every parameter and buffer, or fails. Returns warnings."""
    wanted = network.state_dict()
    found = _found(checkpoint, file, key)
    aligned = {name: _aligned(state, wanted) for name, state in found.items() if key in (None, name)}
    fits = {name: _fit(state, wanted) for name, (state, _) in aligned.items()}
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    chosen = next((name for name in _USUAL_KEYS if name in best), best[0])
    state, outside = aligned[chosen]
    buffers = dict(network.named_buffers())  # with those that the network no longer saves
    state = {
        name: tensor
        for name, tensor in state.items()
        if name in wanted or not (name in buffers or any(fnmatch.fnmatchcase(name, p) for p in ignored))
    }
    _require_match(state, wanted, file)
    network.load_state_dict(state, strict=False)
    warnings = _rivals(file, chosen, [name for name in best if name != chosen])
    if left_out := first_few(outside, 4):
        warnings.append(f"'{file}' holds tensors outside the network, which were left out: {left_out}.")
    return warnings


def closest_state(network: torch.nn.Module, checkpoint: Any, key: str | None) -> State:
    """The checkpoint's weights that fit the network best, under its names. They may not fit at all."""
    wanted = network.state_dict()
    found = [_aligned(state, wanted)[0] for name, state in state_dicts(checkpoint) if key in (None, name)]
    return max(found, key=lambda state: _fit(state, wanted), default={})


def saved_sizes(checkpoint: Any) -> set[int]:
    """How many numbers each set of weights in the checkpoint has."""
    return {sum(tensor.numel() for tensor in state.values()) for _, state in state_dicts(checkpoint)}


def usual_state(checkpoint: Any, file: str, key: str | None) -> tuple[State, list[str]]:
    """The weights and warnings, for a library that fits them to its network itself."""
    found = _found(checkpoint, file, key)
    largest = [name for name, state in found.items() if len(state) == max(map(len, found.values()))]
    chosen = key if key is not None else next((name for name in _USUAL_KEYS if name in largest), largest[0])
    others = [name for name in largest if name != chosen and key is None]
    return {_bare(name): tensor for name, tensor in found[chosen].items()}, _rivals(file, chosen, others)


def _found(checkpoint: Any, file: str, key: str | None) -> dict[str, State]:
    found = dict(state_dicts(checkpoint))
    if not found:
        raise EngineryError(f"'{file}' holds no tensors by name.", "Save model.state_dict() in it.")
    if key is not None and key not in found:
        raise EngineryError(
            f"source.weights_key: '{file}' has no weights under '{key}'.", suggest(key, found)
        )
    return found


def _rivals(file: str, chosen: str, others: Sequence[str]) -> list[str]:
    if not others:
        return []
    return [
        f"'{file}' holds several sets of weights that fit. '{chosen}' was used, not {first_few(others, 4)}; "
        "source.weights_key chooses."
    ]


def state_dicts(value: Any, key: str = "") -> Iterator[tuple[str, State]]:
    """Each set of tensors in a checkpoint, with the keys that lead to it."""
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return
    tensors = {name: item for name, item in value.items() if isinstance(name, str) and torch.is_tensor(item)}
    if tensors:
        yield key, tensors
    for name, item in value.items():
        if not str(name).startswith("optim"):
            yield from state_dicts(item, f"{key}.{name}" if key else str(name))


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _aligned(state: State, wanted: State) -> tuple[State, list[str]]:
    """The weights under the network's names, and the names that lie outside the prefix that it had."""
    if set(wanted) <= set(state):
        return state, []
    own = {_bare(name): name for name in wanted}
    bare = {_bare(name): tensor for name, tensor in state.items()}
    votes = collections.Counter({"": 0})
    for name in bare:
        starts = [0] + [at + 1 for at, letter in enumerate(name) if letter == "."]
        votes.update(name[:start] for start in starts if name[start:] in own)
    (prefix, most), *rest = votes.most_common()
    if prefix and most == len(own) and (rivals := [other for other, count in rest if count == most]):
        raise EngineryError(
            f"The weights hold this network more than once, under {first_few([prefix, *rivals], 4)}.",
            "Save the one that you want alone, or let the factory build the module that holds them all.",
        )
    inside = {name[len(prefix) :]: tensor for name, tensor in bare.items() if name.startswith(prefix)}
    outside = [name for name in bare if not name.startswith(prefix)]
    return {own.get(name, name): tensor for name, tensor in inside.items()}, outside


def _same_shape(given: Any, own: Any) -> bool:
    return is_lazy(own) or given.shape == own.shape


def _fit(state: State, wanted: State) -> int:
    return sum(name in wanted and _same_shape(tensor, wanted[name]) for name, tensor in state.items())


def _require_match(state: State, wanted: State, file: str) -> None:
    """Left-over weights fail too: those of a ResNet-34 fill a ResNet-18 without a gap."""
    tensors = {name: own for name, own in wanted.items() if torch.is_tensor(own)}
    # safetensors stores tied weights once.
    places = {name: id(own) if is_lazy(own) else own.data_ptr() for name, own in tensors.items()}
    filled = {places[name] for name in tensors if name in state}
    unfilled = [name for name in tensors if places[name] not in filled]
    missing = [name for name in unfilled if not name.endswith("num_batches_tracked")]
    unlike = [
        f"{name} ({list(state[name].shape)} in the file, {list(own.shape)} in the network)"
        for name, own in tensors.items()
        if name in state and not _same_shape(state[name], own)
    ]
    extra = [name for name in state if name not in wanted]
    kinds = {"of another shape": unlike, "missing": missing, "with no place in it": extra}
    faults = [f"{len(names)} {what}: {first_few(names, 4)}" for what, names in kinds.items() if names]
    if not faults:
        return
    fix = "Check source.weights, and that the rest of `source` names the network that was trained."
    if not missing and not unlike:
        fix += " If the left-over tensors served only in training, list them in source.ignore_weights."
    raise EngineryError(
        f"The weights in '{file}' belong to another network. Tensors " + "; ".join(faults) + ".", fix
    )
