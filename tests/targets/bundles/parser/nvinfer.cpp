// This calls a bundle's parser as nvinfer does: by name, out of its library. It is loaded through ctypes.
#include <dlfcn.h>

#include "nvdsinfer_custom_impl.h"

using Report = void (*)(unsigned, float, float, float, float, float, const float *, unsigned, unsigned, unsigned);

static std::vector<NvDsInferLayerInfo> layers;

extern "C" void add_layer(const char *name, int is_integer, unsigned rank, const unsigned *sizes, void *data) {
    NvDsInferLayerInfo layer{};
    layer.layerName = name;
    layer.dataType = is_integer ? INT32 : FLOAT;
    layer.buffer = data;
    layer.inferDims.numDims = rank;
    layer.inferDims.numElements = 1;
    for (unsigned axis = 0; axis < rank; ++axis) layer.inferDims.numElements *= layer.inferDims.d[axis] = sizes[axis];
    layers.push_back(layer);
}

extern "C" bool parse(const char *library, const char *function, unsigned width, unsigned height, unsigned classes,
                      float threshold, Report report) {
    const auto parser = reinterpret_cast<NvDsInferInstanceMaskParseCustomFunc>(dlsym(dlopen(library, RTLD_NOW), function));
    NvDsInferParseDetectionParams params;
    params.numClassesConfigured = classes;
    params.perClassPreclusterThreshold.assign(classes, threshold);
    std::vector<NvDsInferInstanceMaskInfo> objects;
    const bool parsed = parser && parser(layers, {width, height, 3}, params, objects);
    for (const auto &each : objects) {
        report(each.classId, each.detectionConfidence, each.left, each.top, each.width, each.height, each.mask,
               each.mask_width, each.mask_height, each.mask_size);
        delete[] each.mask;
    }
    layers.clear();
    return parsed;
}
