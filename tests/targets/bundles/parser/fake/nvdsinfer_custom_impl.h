// A FAKE of DeepStream's header, with only the names that a parser of instance masks uses.
#include <vector>

enum NvDsInferDataType { FLOAT, HALF, INT8, INT32 };
struct NvDsInferDims { unsigned numDims, d[8], numElements; };
struct NvDsInferLayerInfo { NvDsInferDataType dataType; NvDsInferDims inferDims; const char *layerName; void *buffer; };
struct NvDsInferNetworkInfo { unsigned width, height, channels; };
struct NvDsInferParseDetectionParams { unsigned numClassesConfigured; std::vector<float> perClassPreclusterThreshold; };
struct NvDsInferInstanceMaskInfo {
    unsigned classId;
    float left, top, width, height, detectionConfidence, *mask;
    unsigned mask_width, mask_height, mask_size;
};
using NvDsInferInstanceMaskParseCustomFunc = bool (*)(
    const std::vector<NvDsInferLayerInfo> &, const NvDsInferNetworkInfo &, const NvDsInferParseDetectionParams &,
    std::vector<NvDsInferInstanceMaskInfo> &);
