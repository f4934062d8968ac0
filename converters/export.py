"""The export stage: any supported model as ONNX, with proof that it computes what its source does."""

from pathlib import Path
from types import ModuleType

from converters.errors import EngineryError
from converters.findings import Findings
from converters.frontends.sources import framework_of
from converters.settings.source import ExportSettings, Source

_OWN_KEYS = {
    "caffe": ("converter", "layers", "ignore_fields", "ignore_weights"),
    "tensorflow": ("tags", "signature", "pin", "repair_ssd", "layers", "allow_pickle"),
    "onnx": ("repair_ssd",),
    "pytorch": (
        *("module", "factory", "args", "allow_pickle", "exporter"),
        *("weights_key", "ignore_weights", "random_weights"),
    ),
}


def export_model(settings: ExportSettings, out: Path) -> Findings:
    """Writes exported.onnx and exported.json into `out`."""
    framework = framework_of(settings.source.model_dump(mode="json"))
    _refuse_foreign_keys(settings.source, framework)
    findings: Findings = front_end(framework).export(settings, out)
    findings.facts = {"framework": framework} | findings.facts
    return findings


def front_end(framework: str) -> ModuleType:
    """The module with that framework's `export` and `inspect`. Only the one that is needed is imported."""
    module: ModuleType
    if framework == "caffe":
        import converters.caffe.frontend as module
    elif framework == "tensorflow":
        import converters.tensorflow.frontend as module
    elif framework == "pytorch":
        import converters.pytorch.frontend as module
    else:
        import converters.onnx.frontend as module
    return module


def _refuse_foreign_keys(source: Source, framework: str) -> None:
    """A key that nothing reads would let its author believe in a setting that has no effect."""
    foreign = [key for keys in _OWN_KEYS.values() for key in keys if key not in _OWN_KEYS.get(framework, ())]
    for key in foreign + (["weights"] if framework == "onnx" else []):
        if getattr(source, key) != Source.model_fields[key].get_default(call_default_factory=True):
            raise EngineryError(
                f"source.{key} does not apply to this model, whose framework is {framework}.",
                "Remove the key, or correct source.framework.",
            )
