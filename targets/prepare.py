"""The PrepareTarget stage turns one clean graph into what one target's builder is given."""

import shutil
import tempfile
from pathlib import Path

import onnx_ir as ir

from converters.findings import Check, Findings, Repair
from converters.graph.files import load_graph, refreshed, save_graph
from converters.graph.interface import Interface
from converters.graph.lineage import Lineage
from converters.graph.operators import QDQ
from converters.graph.shapes import infer_shapes
from converters.heads.nms.exported_plugins import exported_plugins
from converters.heads.nms.node import LOWEST_OPSET, find_nms
from converters.heads.nms.suppression import is_nms_loop
from converters.precision.formats.int8 import INT8
from converters.precision.formats.table import FORMATS
from converters.precision.quantization.cache import cache_text
from converters.precision.quantization.shared_ranges import tied_ranges
from converters.precision.record import Plan
from converters.precision.structure import weighted_nodes
from targets.check.blocker import refuse_errors
from targets.check.report import check_traced
from targets.check.rules.hardware import hardware_blockers
from targets.check.rules.quantized import is_fp8
from targets.check.traced_graph import TracedGraph
from targets.lowering.bindings import lower_shapes_for_nvinfer, lower_types_for_nvinfer
from targets.lowering.float16 import has_float16, widen_float16
from targets.lowering.lower import lower
from targets.lowering.operators.exported_plugins import lower_exported_plugins, with_plugins_spelled_out
from targets.lowering.operators.negative_indices import count_from_start
from targets.lowering.operators.nms import candidate_count, lower_nms
from targets.lowering.operators.nms_plugins import plugin_nodes, twin_of
from targets.lowering.operators.own_nms import keep_own_nms_in_fp32, lower_own_nms
from targets.lowering.raw_outputs import without_head
from targets.lowering.rewrite import kept_in_fp32
from targets.prepared import Prepared
from targets.settings.graph import PrepareSettings
from targets.tracing.sizes import Sizes

MODEL, REFERENCE, CACHE, RECORD = "model.onnx", "reference.onnx", "calibration.cache", "prepared.json"
SIMULATION = "simulation.onnx"

_PLAIN_NMS_IN_FP16 = (
    "With FP16 allowed, TensorRT 8.5 computes NMS from plain operators in FP16, and fails to build it for a "
    "range of batch sizes. If the build or its check fails, use FP32 or a plugin: set `nms: efficient` on "
    "the target. If a model's own NMS stays plain even so, name the boxes and scores under `outputs` and "
    "add `detection:`."
)
_OUR_FAULT = "This is a fault in Enginery, not in your model. Please report it with the stage's log."


def prepare_target(
    clean: Path, plan: Path | None, settings: PrepareSettings, out: Path, exported: Path | None = None
) -> Findings:
    """`plan` is the folder of PlanPrecision; None for FP32. Only NVDLA's table reads `exported`."""
    refuse_errors(hardware_blockers(settings.platform, settings.options, settings.precision))
    with tempfile.TemporaryDirectory(prefix="enginery-") as scratch:
        graph = without_head(clean, Path(scratch)) if settings.raw_outputs else clean
        stage = _Stage(graph, plan, settings, out)
        if settings.platform.builder == "nvdla":
            stage.write_nvdla_tables(exported)
        else:
            stage.lower()
            stage.apply_plan()
            stage.check()
            stage.prove()
            if settings.deepstream:
                stage.shape_for_nvinfer()
        stage.write()
    return stage.findings


class _Stage:
    """This holds the graph while the stage's steps change it.

    Imports are late, since an FP32 graph that already fits needs neither a plan nor ONNX Runtime.
    """

    def __init__(self, clean: Path, plan: Path | None, settings: PrepareSettings, out: Path) -> None:
        self.clean, self.settings, self.out = clean, settings, out
        self.platform, self.precision, self.findings = settings.platform, settings.precision, Findings()
        self.interface = Interface.beside(clean)
        self.sizes = Sizes.of_interface(self.interface)
        self.model = load_graph(clean)
        self.is_half = has_float16(self.model)
        # The float graph of plain operators. It is the model itself until `_copy_reference`.
        self.reference = self.model
        # A builder that picks precisions itself is not allowed FP8, so such a graph carries its own.
        fmt = FORMATS.get(settings.precision)
        self.needs_types = bool(fmt and not fmt.is_integer) or any(map(is_fp8, self.model.graph.all_nodes()))
        typed = self.platform.strongly_typed or (self.needs_types and self.platform.at_least("10.0"))
        self.prepared = Prepared(precision=settings.precision, typed=typed)
        self.plan = Plan.load(plan) if plan else None
        self.planned = weighted_nodes(self.model.graph)

    def _record(self, **fields: object) -> None:
        self.prepared = self.prepared.model_copy(update=fields)

    def lower(self) -> None:
        model, plan, settings, repairs = self.model, self.plan, self.settings, self.findings.repairs
        lineage = Lineage(model)
        lowest = plan.number_format.lowest_opset if plan and plan.form == "qdq" else LOWEST_OPSET
        repairs += widen_float16(model, self.platform, settings.precision)
        repairs += lower_exported_plugins(model, self.platform, self.sizes, settings.options.nms)
        repairs += self._lower_own_nms()
        repairs += count_from_start(model, self.platform, self.sizes)
        repairs += lower(model, self.platform, self.sizes, settings.plugin_ops, lowest)
        if settings.deepstream:
            repairs += lower_types_for_nvinfer(model, self.platform.deepstream_release)
        candidates = None
        if found := find_nms(model):
            self._record(nms=found.nms, class_count=found.class_count)
            candidates = candidate_count(found)
            repairs.append(lower_nms(model, found, self.platform, settings.options.nms))
            repairs += lower(model, self.platform, self.sizes, settings.plugin_ops, lowest)
        keep_own_nms_in_fp32(model)
        if plugin_nodes(model):
            self.reference = twin_of(model, candidates)
        if exported_plugins(model.graph):
            self.reference = with_plugins_spelled_out(self.reference, self.sizes)
        if repairs:
            layers = lineage.carry(self.interface.layers, model)
            self.interface = refreshed(self.interface, model).model_copy(update={"layers": layers})

    def _lower_own_nms(self) -> list[Repair]:
        def prove(twin: ir.Model) -> Check:
            from targets.lowering.proof import prove_selection

            return prove_selection(self.clean, twin, self.is_half)

        marked = self.interface.padding.suppressions if self.interface.padding else ()
        return lower_own_nms(self.model, marked, self.platform, self.sizes, self.settings.options.nms, prove)

    @property
    def _plan_changes_graph(self) -> bool:
        """Otherwise it reaches the builder as flags and a cache."""
        return bool(self.plan and (self.prepared.typed or self.plan.tuned or self.plan.form == "qdq"))

    def _copy_reference(self) -> None:
        if self.reference is self.model:
            self.reference = self.model.clone()

    def apply_plan(self) -> None:
        if not self.plan:
            return
        from converters.precision.apply import apply_plan
        from converters.precision.statistics.missing_ranges import with_missing_ranges, without_new_layers

        typed = self.prepared.typed
        if self.plan.method == "cache" and self.settings.data is None:
            from converters.data.generated import as_fed

            self.interface = as_fed(self.interface, self.plan.ranges)  # for the check on the device
        plan = without_new_layers(self.plan, self.model.graph, self.planned)
        plan = with_missing_ranges(plan, self.reference, self.interface, self.settings.data)
        too_fine = dict.fromkeys(kept_in_fp32(self.model), "it holds coordinates in pixels, or a long sum")
        self.plan = plan = plan.replace(fp32=plan.fp32 | too_fine)
        if self._plan_changes_graph:
            self._copy_reference()
        constraints = apply_plan(self.model, plan, typed=typed)
        if not typed:  # left to itself, the builder would pick a plugin's FP16 kernel, where close scores tie
            constraints |= {node.name or "": "fp32" for node in plugin_nodes(self.model)}
        self._record(layer_precisions=constraints, int8=plan.form if plan.precision == INT8.name else None)
        if plan.form == "cache":
            (self.out / CACHE).write_bytes(cache_text(self.model, plan, self.platform.version).encode())

    def check(self) -> None:
        options, declared = self.settings.options, self.settings.plugin_ops
        if self.model.functions:
            from converters.cleanup.passes.plugins import drop_twins

            self._copy_reference()
            drop_twins(self.model, declared)
        traced = TracedGraph(self.model, self.sizes, self.platform, options, self.precision, declared)
        blockers = check_traced(traced)
        warnings = [blocker for blocker in blockers if blocker.severity == "warning"]
        self.findings.warnings += [f"{warning.headline} {warning.fix}" for warning in warnings]
        allows_fp16 = self.precision != "fp32" and not self.platform.at_least("10.0")
        if allows_fp16 and any(map(is_nms_loop, self.model.graph)):
            self.findings.warnings.append(_PLAIN_NMS_IN_FP16)
        refuse_errors(blockers, self.findings)
        fit = Check(name=f"fits {self.platform.title}", status="passed", figures={"nodes": len(traced.nodes)})
        self.findings.checks.append(fit)
        used = dict.fromkeys(node.op_type for node in traced.nodes)
        plugins = tuple(op_type for op_type in used if op_type not in traced.operators.native)
        self._record(dla=options.dla, gpu_fallback=options.gpu_fallback, plugin_ops=plugins)
        if not self.needs_types and any(op_type in QDQ for op_type in used):
            self._record(int8="qdq")

    def prove(self) -> None:
        if self.findings.repairs:
            from targets.lowering.proof import prove_lowering

            for check in prove_lowering(self.clean, self.reference, self.is_half):
                self.findings.require(check, _OUR_FAULT)
        if self.plan and self._plan_changes_graph:
            from converters.precision.apply import check_applied

            check = check_applied(self.reference, self.plan, self.interface, typed=self.prepared.typed)
            self.findings.require(check, _OUR_FAULT)

    def shape_for_nvinfer(self) -> None:
        """After the proofs, which compare shapes. It only adds axes of size 1."""
        release = self.platform.deepstream_release
        if self.reference is not self.model:
            lower_shapes_for_nvinfer(self.reference, self.interface, release)
        if repairs := lower_shapes_for_nvinfer(self.model, self.interface, release):
            self.findings.repairs += repairs
            self.interface = refreshed(self.interface, self.model)

    def write_nvdla_tables(self, exported: Path | None) -> None:
        from targets.nvdla.folder import write_nvdla

        assert self.plan is not None, "NVDLA takes only INT8, which has a plan"
        # Measured ranges are tied already, but not those of a user's cache.
        plan = self.plan.replace(ranges=tied_ranges(self.model.graph, self.plan.ranges))
        folder = self.out / "nvdla"
        proof = write_nvdla(self.model, self.interface, plan, exported, self.settings.data, folder)
        self.findings.require(proof, _OUR_FAULT)
        (self.out / CACHE).write_bytes(cache_text(self.model, plan, self.platform.version).encode())
        self._record(int8="cache")

    def write(self) -> None:
        model, is_one_file = self.out / MODEL, not _has_external_data(self.model)
        changed = self.findings.repairs or self.reference is not self.model or self.prepared.layer_precisions
        if is_one_file and not changed:
            shutil.copyfile(self.clean, model)
        else:
            save_graph(self.model, model)
        self.interface.write_beside(model)
        if self.reference is not self.model:
            save_graph(self.reference, self.out / REFERENCE)
            self.interface.write_beside(self.out / REFERENCE)
        self.prepared.write(self.out / RECORD)
        self.findings.facts |= {
            "opset": self.model.opset_imports[""],
            "plugin_ops": list(self.prepared.plugin_ops),
            "int8": self.prepared.int8,
            "simulation": self._write_simulation(),
        }

    def _write_simulation(self) -> str:
        """Returns the file that shows on a CPU what the engine will give.

        That is the builder's graph, unless it leaves plugins or the rounding to TensorRT.
        """
        plan, prepared = self.plan, self.prepared
        has_twins = bool(prepared.plugin_ops) and self.reference is not self.model
        if not has_twins and (not plan or prepared.typed or plan.form == "qdq"):
            return MODEL
        graph = self.reference
        if plan:
            from converters.precision.simulation import simulated

            graph = simulated(infer_shapes(graph.clone()), plan)
        save_graph(graph, self.out / SIMULATION)
        return SIMULATION


def _has_external_data(model: ir.Model) -> bool:
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return any(isinstance(tensor, ir.ExternalTensor) for tensor in weights)
