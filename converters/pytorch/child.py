"""This module runs in PyTorch's process. It and its imports keep to Python 3.8, NumPy and PyTorch."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any, Iterator

from converters.errors import EngineryError
from converters.frontends.declared import Declared
from converters.frontends.extras import require_extra

require_extra("torch", "torch", "numpy")

import numpy as np
import torch

from converters.pytorch.branches import sizes_to_check
from converters.pytorch.calling import Flat
from converters.pytorch.detection.child import Split, needs_head, split_detector
from converters.pytorch.detection.reading import card_of
from converters.pytorch.exporters import FixedAxis, Job, export_graph
from converters.pytorch.factory import build_network, explained
from converters.pytorch.guessing import guess_inputs
from converters.pytorch.messages import Arrays, Conversion, Loaded, Model, Plan, Sizes
from converters.pytorch.programs import Program, load_script
from converters.pytorch.seeds import seed_everything, unloaded_digests
from converters.pytorch.unpickling import load_file
from converters.pytorch.weights import load_weights

_FOLDABLE = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd, torch.nn.Identity)
_ENDS = 2
"""The first feeds of a plan have the smallest and the largest shapes."""


def describe(source: Model) -> list[Declared] | dict[str, Any]:
    """What the model says of its inputs: all of it for a program, or its card, and for the others a guess."""
    loaded = _load(source)
    network = loaded.network
    return loaded.card or (network.inputs if isinstance(network, Program) else guess_inputs(network))


def export(
    source: Model, inputs: list[str], outputs: list[str] | None, plans: list[Plan], folder: Path
) -> Conversion:
    """Exports into `folder`, by the first plan that the network can follow."""
    network, warnings, card, facts = loaded = _load(source)
    flat = _flat(network, inputs, outputs)
    digests = unloaded_digests(network, bool(source.weights)) if source.format == "factory" else {}
    with torch.no_grad():
        if needs_head(network, source):
            return _export_detector(
                loaded, split_detector(network, source, inputs, plans[0], folder), source, digests
            )
        for chosen, plan in enumerate(plans):
            with _foldable_modules(network) as fed_by:
                if not (expected := _record(flat, plan, is_last=plan is plans[-1])):
                    continue
            try:
                job = Job(flat, _tensors(plan.example), plan.dynamic, folder, source.format == "family")
                exported = export_graph(job, source.exporter)
                break
            except FixedAxis:
                if chosen == len(plans) - 1:
                    raise
        has_branches = exported.frozen or exported.exporter == "dynamo"
        sizes = sizes_to_check(plan.sizes, plan.spans, exported.conditions) if has_branches else []
        cuts = _record_cuts(flat, plan, sizes)
    if exported.frozen:
        warnings.append(
            f"The trace keeps what Python decided for one example at {', '.join(exported.frozen[:5])}. "
            "It was checked at a spread of sizes, not at all of them."
        )
    return Conversion(
        plan=chosen,
        graph=str(exported.file),
        exporter=exported.exporter,
        torch=str(torch.__version__),
        outputs=flat.names,
        expected=expected,
        cuts=cuts,
        modules=[name for name, _ in network.named_modules() if name],
        fed_by=fed_by,
        digests=digests,
        warnings=warnings,
        card=card,
        facts=facts,
    )


def _export_detector(loaded: Loaded, split: Split, source: Model, digests: dict[str, str]) -> Conversion:
    job = split.job
    with _foldable_modules(loaded.network) as fed_by:
        job.network(*(each[:1] for each in job.example))
    exported = export_graph(job, source.exporter)
    return Conversion(
        plan=0,
        graph=str(exported.file),
        exporter=exported.exporter,
        torch=str(torch.__version__),
        outputs=job.network.names,
        expected={},
        cuts=[],
        modules=[name for name, _ in loaded.network.named_modules() if name],
        fed_by=fed_by,
        digests=digests,
        warnings=loaded.warnings + split.warnings,
        card=loaded.card,
        facts=loaded.facts,
        detector=split.detector,
        reference=split.reference,
    )


def random_tensors(
    source: Model,
    inputs: list[str],
    outputs: list[str] | None,
    runs: list[tuple[Arrays, Arrays]],
    digests: dict[str, str],
) -> list[str]:
    """The tensors that come out otherwise from other seeds than in `export`, if the outputs do too."""
    network = _load(source, seed=1).network
    now = unloaded_digests(network, bool(source.weights))
    random = [name for name in digests if now.get(name) != digests[name]]
    if needs_head(network, source):  # an untrained one may find nothing, whatever its weights
        return random
    flat = _flat(network, inputs, outputs)
    with torch.no_grad():
        for feeds, expected in runs if random else ():
            for before, result in zip(expected, flat(*_tensors(feeds))):
                if before.shape != result.shape or not np.allclose(before, result.detach(), 1e-6, 0, True):
                    return random
    return []


def _flat(network: Any, inputs: list[str], outputs: list[str] | None) -> Flat:
    # The fused kernel of PyTorch's transformer layers has no ONNX form.
    if hasattr(torch.backends, "mha"):
        torch.backends.mha.set_fastpath_enabled(False)
    flat: Flat = Flat(network, inputs, outputs).eval()
    return flat


def _load(source: Model, seed: int = 0) -> Loaded:
    seed_everything(seed)
    sys.dont_write_bytecode = True  # the user's folders are not ours to write in
    path, trusted = Path(source.path or ""), source.allow_pickle
    warnings: list[str] = []
    network: Any
    if source.format == "family":
        assert source.module
        loaded: Loaded = importlib.import_module(source.module).load(source)
        return loaded._replace(network=loaded.network.cpu().float())
    if source.format == "program":
        network = Program(path, trusted)
        return Loaded(network, network.warnings)
    if source.format == "script":
        network, warnings = load_script(path)
    elif source.format == "factory":
        assert source.module and source.factory
        network = build_network(source.path, source.module, source.roots, source.factory, source.args)
    else:
        sys.path.append(str(path.parent))
        network = _pickled_network(load_file(path, "source.path", trusted), path, source.weights_key)
    if source.weights:
        weights = Path(source.weights)
        checkpoint = load_file(weights, "source.weights", trusted)
        warnings += load_weights(network, checkpoint, weights.name, source.weights_key, source.ignore_weights)
    while isinstance(network, torch.nn.DataParallel) or hasattr(network, "_orig_mod"):
        network = getattr(network, "_orig_mod", None) or network.module
    return Loaded(network.cpu().float(), warnings, card_of(network) if needs_head(network, source) else None)


def _pickled_network(loaded: Any, path: Path, key: str | None) -> Any:
    entries = loaded if isinstance(loaded, dict) else {}
    for candidate in [entries.get(key)] if key else [loaded, entries.get("model"), *entries.values()]:
        if isinstance(candidate, torch.nn.Module):
            return candidate
    line = f"For a torchvision model, run `enginery build torchvision:NAME --weights {path.name}`."
    if importlib.util.find_spec("torchvision"):
        from converters.families.loaders.torchvision.fitting import fitting_line

        line = fitting_line(loaded, path.name, key)
    code = f"the code that builds it: source: {{path: nets.py, factory: build, weights: {path.name}}}."
    raise EngineryError(
        f"'{path.name}' holds weights, but not the network that they belong to.",
        f"{line} Otherwise name {code}" if line else f"Name {code}",
    )


def _tensors(arrays: Arrays) -> tuple[Any, ...]:
    """These are copies, as are `_arrays`, since a network may write into its inputs and its last results."""
    return tuple(torch.from_numpy(array.copy()) for array in arrays)


def _arrays(tensors: tuple[Any, ...]) -> Arrays:
    return [tensor.detach().numpy().copy() for tensor in tensors]


def _record(flat: Flat, plan: Plan, is_last: bool) -> dict[int, Arrays]:
    """The network's own results, by feed. Empty if it fails or loses the batch, and a plan is left."""
    expected = {}
    for run, feeds in enumerate(map(_tensors, plan.feeds)):
        try:
            results = flat(*feeds)
        except EngineryError:
            raise
        except Exception as error:
            if run >= _ENDS:  # between them, many networks take only multiples of their stride
                continue
            if not is_last:
                return {}
            shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in zip(flat.inputs, feeds))
            raise EngineryError(
                f"The network itself fails on {shapes}: {explained(error)}",
                "Check `shape`, `dtype` and `range` under `inputs`, and the sizes in `batch` and `axes`.",
            ) from error
        if not is_last and any(each.shape[:1] != feeds[0].shape[:1] for each in results):
            return {}
        expected[run] = _arrays(results)
    return expected


def _record_cuts(flat: Flat, plan: Plan, tried: list[Sizes]) -> list[tuple[Sizes, Arrays]]:
    """The results for the largest feed cut down to each of these sizes, where the network takes it."""
    cuts = []
    for sizes in tried:
        feeds = [
            feed[tuple(slice(sizes.get(axes.get(at, ""))) for at in range(feed.dim()))].contiguous()
            for feed, axes in zip(_tensors(plan.feeds[1]), plan.dynamic)
        ]
        with contextlib.suppress(Exception):  # the network does not take this size
            cuts.append((sizes, _arrays(flat(*feeds))))
    return cuts


@contextlib.contextmanager
def _foldable_modules(network: Any) -> Iterator[dict[str, str]]:
    """Notes each batch norm and dropout with the module that feeds it, since exporters fold the two."""
    fed_by: dict[str, str] = {}
    last: list[Any] = [None, ""]

    def note(name: str) -> Any:
        def hook(module: Any, given: Any, result: Any) -> None:
            if isinstance(module, _FOLDABLE) and given and given[0] is last[0]:
                fed_by.setdefault(name, last[1])
            last[:] = result, name

        return hook

    hooks = [
        module.register_forward_hook(note(name))
        for name, module in network.named_modules()
        if name and not list(module.children()) and not isinstance(module, torch.jit.ScriptModule)
    ]
    yield fed_by
    for hook in hooks:
        hook.remove()
