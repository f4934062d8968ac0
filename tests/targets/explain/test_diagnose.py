"""These lines are model-written, after reported failures. test_agreement.py explains a real builder's logs."""

# ruff: noqa: E501

import pytest

from targets.explain.diagnose import _known, explain

LOGS = {
    "loop-volume": "[E] Error[4]: [graphShapeAnalyzer.cpp::analyzeShapes::2084] Error Code 4: Miscellaneous (IConvolutionLayer expand/Conv2D: tensor volume exceeds 2147483648, dimensions are [1024,96,150,150])",
    "boolean-shuffle": "[E] 2: [optimizer.cpp::getFormatRequirements::3103] Error Code 2: Internal Error (Assertion !n->candidateRequirements.empty() failed. No supported formats for /Gather_2/Where/Reshape)",
    "merged-scales": "[E] 2: [graphOptimizer.cpp::mergeScales::884] Error Code 2: Internal Error (Assertion equalOrZero({result.scale.count(), result.shift.count(), result.power.count()}) failed. )",
    "mask-dimension": "[W] Skipping tactic 0x0 due to exception [myelinTensorSetMaskDimension] Called with too large an index (0).\n[E] 10: Internal Error (Could not find any implementation for node {ForeignNode[a...b]}.)",
    "volume": "[E] [TRT] conv: tensor volume exceeds (2^31)-1, dimensions are [64,256,512,512]",
    "workspace": "[W] [TRT] Skipping tactic 0 due to insufficient memory on requested size of 110933120 detected for tactic 0x0.\n[E] Error[4]: Could not find any implementation for node {ForeignNode[4107...ScatterND_8175]} due to insufficient workspace.",
    "baked-batch": "ERROR: [TRT]: Reshape_230: reshape would change volume\nInstruction: RESHAPE{1 19840 2} {9920 2}",
    "output-without-batch": "nvdsinfer_context_impl.cpp:1341: allocateBuffers(): Assertion `bindingDims.numElements > 0' failed.",
    "uff": "[TensorRT] ERROR: UffParser: Validator error: Cast: Unsupported operation _Cast",
    "caffe-field": '[libprotobuf ERROR] Error parsing text-format ditcaffe.NetParameter: 171:14: Message type "ditcaffe.PoolingParameter" has no field named "ceil_mode".',
    "caffe-rank": "python3: ./trtutils.h: nvinfer1::DimsCHW getCHW(const nvinfer1::Dims&): Assertion `d.nbDims >= 3' failed.",
    "caffe-layer": "[E] could not parse layer type Axpy",
    "removed-parser": "AttributeError: module 'tensorrt' has no attribute 'CaffeParser'",
    "output-name": "TypeError: mark_output(): incompatible function arguments.\nInvoked with: <INetworkDefinition>, None",
    "input-name": '[E] Cannot find input tensor with name "input_tensor" in the network inputs!',
    "input-layout": "NvDsInferContext[UID 1]: Error: RGB/BGR input format specified but network input channels is not 3",
    "uint8": "Unsupported ONNX data type: UINT8 (2)",
    "topk": "Error Code 3: API Usage Error (Parameter check failed, condition: k > 0 && k <= kMAX_TOPK_K",
    "plugin-library": "getPluginCreator could not find plugin EfficientNMS_TRT version 1\nSerialization assertion creator failed.Cannot deserialize plugin since corresponding IPluginCreator not found in Plugin Registry",
    "operator": "[I] No importer registered for op: LayerNormalization. Attempting to import as plugin.\n[E] 3: getPluginCreator could not find plugin: LayerNormalization version: 1",
    "newer-opset": "terminate called after throwing an instance of 'std::out_of_range'\n  what():  Attribute not found: axes",
    "resize": '[8] Assertion failed: (transformationMode == "asymmetric") && "This version of TensorRT only supports asymmetric resize!"',
    "needs-constant": "[8] Assertion failed: inputs.at(1).is_weights()",
    "branches": "Error Code 4: Internal Error (If_12_OutputLayer: IIfConditionalOutputLayer inputs must have the same shape.)",
    "loop-state": "[Recurrence]: IRecurrenceLayer must have inputs with same shape.",
    "quantization": '[6] Assertion failed: shiftIsAllZeros(zeroPoint) && "TensorRT only supports symmetric quantization."',
    "integer-bias": "[E] ITensor::getDimensions: Error Code 4: API Usage Error (bias: input has type Int32 but must have type FP8, FP4, Int4, Int8, or UInt8.",
    "int8-flag": "[E] Error Code 4: Internal Error (Int8 precision has been set for a layer or layer output, but int8 is not configured in the builder)",
    "no-fp8": "[E] Error Code 9: API Usage Error (Networks with FP8 Q/DQ layers require hardware with FP8 support.)",
    "calibrated-topk": "[TRT] [E] [checkSanity.cpp::checkLinks::218] Error Code 2: Internal Error (Assertion item.second != nullptr failed. region should have been removed from Graph::regions)",
    "scatter-reduction": 'In node 3 with name: put and operator: ScatterND (importScatterND): UNSUPPORTED_NODE_ATTR: Assertion failed: !attrs.count("reduction"): Attribute reduction is not supported.',
    "invalid-node": "[E] In node 0 with name: a and operator: Abs (parseNode): INVALID_NODE: Invalid Node - a\nITensor::getDimensions: Error Code 4: API Usage Error (a: takes no such tensor. In checkType at /x.cpp:4)",
    "type": "Unsupported ONNX data type: INT16 (5)",
    "pooling": "This version of TensorRT does not support dilations other than 1.",
    "channels": "conv1: kernel weights has count 864 but 86400 was expected",
    "broadcast": "[E] Add_3: elementwise inputs must have same dimensions or follow broadcast rules (input dimensions were [2,3] and [1,4]).",
    "engine-file": "WARNING: Deserialize engine failed because file path: /opt/net.engine open error",
    "float-shape": "[E] Error Code 9: Internal Error (Floor_8: IUnaryLayer cannot be used to compute a shape tensor)",
    "shape-input": "Optimization profile 0 is missing values for shape input tensor size. In validate",
    "static-batch": "[E] Static model does not take explicit shapes since the shape of inference tensors will be determined by the model itself",
    "profile": "[E] Network has dynamic or shape inputs, but no optimization profile has been defined.",
    "explicit-batch": "[4] Assertion failed: !_importer_ctx.network()->hasImplicitBatchDimension()\nNetwork must have at least one output",
    "external-data": "[E] [TRT] onnx2trt_utils.cpp:1603: Failed to open file: model.onnx.data",
    "not-onnx": "[E] [TRT] ModelImporter.cpp:735: Failed to parse ONNX model from file: model.onnx",
    "calibration": "Calibration failure occurred with no scaling factors detected.",
    "no-int8": "WARNING: INT8 not supported by platform. Trying FP16 mode.",
    "dla-core": "[E] Cannot create DLA engine, 0 not available",
    "dla-layer": "Default DLA is enabled but layer Gather_3 is not supported on DLA and GPU fallback is not enabled",
    "engine-version": "Serialization assertion stdVersionRead == serializationVersion failed.Version tag does not match.",
    "engine-batch": "Backend has maxBatchSize 1 whereas 4 has been requested",
    "box-parser": "Could not find output coverage layer for parsing objects",
    "gpu-architecture": "Error Code 1: Internal Error (Unsupported SM: 0x809)",
    "driver": "[E] Cuda failure: CUDA driver version is insufficient for CUDA runtime version",
    "library": "ImportError: libnvinfer.so.8: cannot open shared object file: No such file or directory",
    "out-of-memory": "[E] Error[1]: Cuda Runtime (out of memory)",
    "removed-option": "[E] Unknown option: --workspace=4096",
    "deconvolution": "MyelinCheckException: conv.cpp:12: Strided & Dilated Deconv are currently not supported",
    "compiler": "Error Code 1: Myelin (MyelinCheckException: formats.cpp:3118: CHECK(def_tactic_desc) failed.",
    "cublas": "[W] Skipping tactic 0x0 due to exception cuBLASLt error 1 querying major version.\n[E] Could not find any implementation for node {ForeignNode[a...y]}.",
    "forced-precision": "[E] 9: Internal Error (No supported formats for nms/EfficientNMS_TRT)",
    "refused-node": "In node 4 with name: put and operator: ScatterND (importScatterND): UNSUPPORTED_NODE_ATTR: Assertion failed: mode == none: ScatterND with reduction is not supported.",
    "no-output": "[E] Error[4]: Network must have at least one output",
    "no-implementation": "[E] Error[10]: Could not find any implementation for node Conv_4.",
}  # fmt: skip

NOISE = "[I] Workspace: 16 MiB\n[W] Your ONNX model has been generated with INT64 weights.\n"


def test_every_known_error_has_a_log_here():
    assert set(LOGS) == {known.name for known in _known()}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_its_root_cause_alone(name):
    (diagnosis,) = explain(f"{NOISE}\x1b[31m{LOGS[name]}\x1b[0m\r\n&&&& FAILED TensorRT.trtexec\n")
    assert diagnosis.name == name
    assert diagnosis.line == LOGS[name].split("\n")[diagnosis.number - 3].strip()[:240]
    assert "«" not in diagnosis.cause + diagnosis.fix


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("loop-volume", ["[1024,96,150,150]", "loop", "smaller image does not help"]),
        ("workspace", ["{ForeignNode[4107...ScatterND_8175]}", "106 MiB", "not the board's memory"]),
        ("baked-batch", ["[1 19840 2] to [9920 2]", "batch"]),
        ("uff", ["it has no Cast", "JetPack 4.6"]),
        ("caffe-field", ["ceil_mode", "Don't delete it"]),
        ("refused-node", ["'put' uses it: ScatterND with reduction is not supported."]),
        ("engine-batch", ["batch: {min: 1, max: 4}"]),
    ],
)
def test_the_facts_of_the_log_are_in_the_answer(name, said):
    (diagnosis,) = explain(LOGS[name])
    assert [words for words in said if words not in diagnosis.cause + diagnosis.fix] == []


SKIPPED = "[W] Skipping tactic 3 due to insufficient memory on requested size of 1109\n"
PLUGIN = "No importer registered for op: EfficientNMS_TRT.\nSuccessfully created plugin: EfficientNMS_TRT\n"
NOT_FOUND = '[8] Assertion failed: creator && "Plugin not found, are the plugin name, version, and namespace correct?"'


@pytest.mark.parametrize(
    ("log", "name", "said"),
    [
        ("RESHAPE{1 19840 2} {9920 2}", "baked-batch", "[1 19840 2]"),
        ("Unsupported operation _FusedBatchNormV3", "uff", "no FusedBatchNormV3"),
        (SKIPPED, "workspace", "1 MiB"),
        (SKIPPED + LOGS["no-implementation"], "workspace", "Conv_4"),
        (SKIPPED + LOGS["workspace"], "workspace", "106 MiB"),
        (SKIPPED + LOGS["out-of-memory"], "out-of-memory", "ran out"),
        (f"{PLUGIN}No importer registered for op: Mine. Attempting\n{NOT_FOUND}", "operator", "for Mine,"),
        (f'While parsing node number 5 [Mish -> "y"]:\n{NOT_FOUND}', "operator", "for Mish,"),
        (f"[I] start\r{LOGS['uint8']}\r".replace(" ", "\xa0"), "uint8", "uint8"),
    ],
)
def test_fragments_and_earlier_warnings_do_not_mislead(log, name, said):
    (diagnosis,) = explain(log)
    assert (diagnosis.name, said in diagnosis.cause) == (name, True)


def test_plain_nms_in_fp16_is_known_by_the_error_of_8_5():
    (diagnosis,) = explain(
        "[E] 1: [myelinImplicitPaddingLayer.cpp::addImplicitPadding::68] Error Code 1: Myelin ([myelinTensorSetMaskDimension] Called with too large an index (0).)"
    )
    assert "nms: efficient" in diagnosis.fix


def test_separate_faults_are_all_told():
    assert [each.name for each in explain(f"{LOGS['input-name']}\n{LOGS['loop-volume']}")] == [
        "loop-volume",
        "input-name",
    ]


@pytest.mark.parametrize(
    "log",
    [
        "",
        NOISE + "&&&& PASSED TensorRT.trtexec",
        "[W] Skipping tactic 3 due to insufficient memory on requested size of 1109\n&&&& PASSED TensorRT.trtexec",
        "[E] Error[2]: Assertion frobnicator != nullptr failed.",
        "[I] No importer registered for op: EfficientNMS_TRT. Attempting to import as plugin.\n[I] Successfully created plugin",
    ],
)
def test_it_does_not_guess(log):
    assert explain(log) == []


NO_DRIVER = "[E] [checkMacros.cpp::catchCudaError::250] Error Code 1: Cuda Runtime (cudaError 35: CUDA driver version is insufficient for CUDA runtime version)\n"


@pytest.mark.parametrize(
    ("log", "names"),
    [
        (f"{NO_DRIVER}[E] Error Code 2: Builder creation failed\n{NO_DRIVER}", ["driver"]),
        (f"{LOGS['integer-bias']}\n{NO_DRIVER}", ["integer-bias"]),
        (NO_DRIVER + LOGS["refused-node"], ["refused-node"]),
        (f"[E] Error Code 2: Assertion frobnicator != nullptr failed.\n{NO_DRIVER}", []),
    ],
)
def test_the_driver_is_blamed_only_where_nothing_else_failed_first(log, names):
    assert [each.name for each in explain(log)] == names


def test_only_a_kits_last_try_counts():
    log = f"Building with a workspace of 1 MiB\n{LOGS['workspace']}\nBuilding with a workspace of 106 MiB\n"
    assert explain(log + "Checking the engine") == []
    assert [(each.name, each.number) for each in explain(log + LOGS["topk"])] == [("topk", 5)]


@pytest.mark.parametrize(
    ("fused", "gate"),
    [
        ("PWN(PWN(/model.1/act/Sigmoid), /model.1/act/Mul)", "/model.1/act/Sigmoid"),
        ("PWN(Sigmoid_1, Mul_2)", "Sigmoid_1"),
        ("PWN(PWN(/se/HardSigmoid), /se/Mul)", None),
        ("PWN(/head/Sigmoid)", None),
    ],
)
def test_a_missing_kernel_is_put_down_to_a_silu_only_if_the_node_has_one(fused, gate):
    (found,) = explain(
        f"[E] 10: Internal Error (Could not find any implementation for node Conv_0 + {fused}.)"
    )
    assert (f"SiLU ({gate})" in found.cause) if gate else ("SiLU" not in found.cause)
    assert "Raise `workspace` first" in found.fix and ("=obey" in found.fix) == bool(gate)
