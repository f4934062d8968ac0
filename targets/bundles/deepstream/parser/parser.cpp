// This parser gives nvinfer the masks, keypoints, rotated boxes or class map of an Enginery engine.
//
// An instance mask is the only shape besides a box that every DeepStream release carries from a parser to
// the screen, so each of them becomes one. All coordinates here are in the pixels of the network's input.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include "nvdsinfer_custom_impl.h"

namespace {

using Layers = std::vector<NvDsInferLayerInfo>;
using Object = NvDsInferInstanceMaskInfo;

constexpr float kVisible = 0.5f;  // the confidence from which a keypoint is drawn
constexpr unsigned kCocoKeypoints = 17;
constexpr int kLimbs[][2] = {{0, 1}, {0, 2},  {1, 3},  {2, 4},  {5, 6},   {5, 7},   {7, 9},   {6, 8},
                             {8, 10}, {5, 11}, {6, 12}, {11, 12}, {11, 13}, {13, 15}, {12, 14}, {14, 16}};

struct Box {
    float left, top, right, bottom;
};

const NvDsInferLayerInfo *find(const Layers &layers, const char *name, NvDsInferDataType type = FLOAT) {
    for (const auto &layer : layers)
        if (layer.layerName && !std::strcmp(layer.layerName, name) && layer.dataType == type && layer.buffer)
            return &layer;
    return nullptr;
}

const float *row_of(const NvDsInferLayerInfo &layer, unsigned row) {
    const std::size_t width = layer.inferDims.numElements / layer.inferDims.d[0];
    return static_cast<const float *>(layer.buffer) + row * width;
}

// Its mask is empty, and has cells of about `cell` pixels. nvinfer frees it with delete[].
Object object_at(const Box &box, float cell) {
    Object object{};
    object.left = box.left;
    object.top = box.top;
    object.width = box.right - box.left;
    object.height = box.bottom - box.top;
    object.mask_width = std::max(1.f, std::round(object.width / cell));
    object.mask_height = std::max(1.f, std::round(object.height / cell));
    object.mask = new float[object.mask_width * object.mask_height]();
    object.mask_size = object.mask_width * object.mask_height * sizeof(float);
    return object;
}

// Raises each cell whose centre is in `area` to value(x, y).
template <typename Value> void paint(Object &object, const Box &area, Value value) {
    const float across = object.width / object.mask_width, down = object.height / object.mask_height;
    const auto cell = [](float place, unsigned cells) {
        return static_cast<unsigned>(std::fmin(std::fmax(std::ceil(place - 0.5f), 0.f), cells));
    };
    const unsigned first = cell((area.left - object.left) / across, object.mask_width);
    const unsigned last = cell((area.right - object.left) / across, object.mask_width);
    const unsigned bottom = cell((area.bottom - object.top) / down, object.mask_height);
    for (unsigned row = cell((area.top - object.top) / down, object.mask_height); row < bottom; ++row)
        for (unsigned column = first; column < last; ++column) {
            float &held = object.mask[row * object.mask_width + column];
            const float x = object.left + (column + 0.5f) * across, y = object.top + (row + 0.5f) * down;
            held = std::fmax(held, value(x, y));
        }
}

// `logits` cover the whole input.
Object with_mask(const Box &box, const float *logits, int rows, int columns, float width, float height) {
    Object object = object_at(box, std::max(1.f, width / columns / 2));
    paint(object, box, [=](float x, float y) {
        x = std::min(std::max(x * columns / width - 0.5f, 0.f), columns - 1.f);
        y = std::min(std::max(y * rows / height - 0.5f, 0.f), rows - 1.f);
        const int left = x, top = y, right = std::min(left + 1, columns - 1);
        const auto along = [=](int row) {
            const float *line = logits + row * columns;
            return line[left] + (x - left) * (line[right] - line[left]);
        };
        const float above = along(top), below = along(std::min(top + 1, rows - 1));
        return 1 / (1 + std::exp(-(above + (y - top) * (below - above))));
    });
    return object;
}

// A line from a point to itself is a dot.
void stroke(Object &object, float x0, float y0, float x1, float y1, float radius) {
    const float dx = x1 - x0, dy = y1 - y0, length = std::max(dx * dx + dy * dy, 1e-6f);
    const Box area{std::min(x0, x1) - radius, std::min(y0, y1) - radius, std::max(x0, x1) + radius,
                   std::max(y0, y1) + radius};
    paint(object, area, [=](float x, float y) {
        const float along = std::min(std::max(((x - x0) * dx + (y - y0) * dy) / length, 0.f), 1.f);
        const float across = x - x0 - along * dx, down = y - y0 - along * dy;
        return across * across + down * down <= radius * radius ? 1.f : 0.f;
    });
}

// Each point is x and y as shares of the input, and a confidence.
Object with_keypoints(const Box &box, const float *points, unsigned count, float width, float height) {
    Object object = object_at(box, 1);
    const float radius = std::max(2.f, std::max(width, height) / 200);
    const auto join = [&](unsigned from, unsigned to, float thickness) {
        const float *a = points + 3 * from, *b = points + 3 * to;
        if (a[2] >= kVisible && b[2] >= kVisible)
            stroke(object, a[0] * width, a[1] * height, b[0] * width, b[1] * height, thickness);
    };
    for (unsigned point = 0; point < count; ++point) join(point, point, radius);
    if (count == kCocoKeypoints)
        for (const auto &limb : kLimbs) join(limb[0], limb[1], radius / 2);
    return object;
}

// The upright box around one that is turned about its centre.
Box around(const Box &box, float angle) {
    const float x = (box.left + box.right) / 2, y = (box.top + box.bottom) / 2;
    const float cos = std::fabs(std::cos(angle)), sin = std::fabs(std::sin(angle));
    const float across = (box.right - x) * cos + (box.bottom - y) * sin;
    const float down = (box.right - x) * sin + (box.bottom - y) * cos;
    return {x - across, y - down, x + across, y + down};
}

Object with_turned_box(const Box &shown, const Box &box, float angle) {
    Object object = object_at(shown, 1);
    const float centre_x = (box.left + box.right) / 2, centre_y = (box.top + box.bottom) / 2;
    const float cos = std::cos(angle), sin = std::sin(angle);
    paint(object, shown, [=](float x, float y) {
        x -= centre_x;
        y -= centre_y;
        const bool inside = std::fabs(x * cos + y * sin) <= box.right - centre_x &&
                            std::fabs(y * cos - x * sin) <= box.bottom - centre_y;
        return inside ? 1.f : 0.f;
    });
    return object;
}

bool parse_objects(const Layers &layers, float width, float height,
                   const NvDsInferParseDetectionParams &params, std::vector<Object> &objects) {
    const auto *boxes = find(layers, "detection_boxes"), *scores = find(layers, "detection_scores");
    const auto *classes = find(layers, "detection_classes"), *count = find(layers, "num_detections");
    const auto *masks = find(layers, "detection_masks"), *keypoints = find(layers, "detection_keypoints");
    const auto *angles = find(layers, "detection_angles");
    if (!boxes || !scores || !classes || !count || !(masks || keypoints || angles)) return false;
    for (unsigned row = 0; row < boxes->inferDims.d[0] && row < *row_of(*count, 0); ++row) {
        const float *corners = row_of(*boxes, row), score = *row_of(*scores, row), id = *row_of(*classes, row);
        // nvinfer would leak the mask of an object that it drops. These tests also fail for NaN.
        if (!(id >= 0 && id < params.numClassesConfigured)) continue;
        if (!(score >= params.perClassPreclusterThreshold[static_cast<unsigned>(id)])) continue;
        const Box box{corners[1] * width, corners[0] * height, corners[3] * width, corners[2] * height};
        const Box whole = angles ? around(box, *row_of(*angles, row)) : box;
        const Box shown{std::max(whole.left, 0.f), std::max(whole.top, 0.f), std::min(whole.right, width),
                        std::min(whole.bottom, height)};
        if (!(shown.left < shown.right && shown.top < shown.bottom)) continue;
        if (masks) {
            const unsigned *sizes = masks->inferDims.d;
            objects.push_back(with_mask(shown, row_of(*masks, row), sizes[1], sizes[2], width, height));
        } else if (keypoints) {
            const unsigned points = keypoints->inferDims.d[1];
            objects.push_back(with_keypoints(shown, row_of(*keypoints, row), points, width, height));
        } else {
            objects.push_back(with_turned_box(shown, box, *row_of(*angles, row)));
        }
        objects.back().classId = id;
        objects.back().detectionConfidence = score;
    }
    return true;
}

// Each class that the map holds becomes one object. The map has the input's size.
void parse_class_map(const NvDsInferLayerInfo &layer, unsigned classes, std::vector<Object> &objects) {
    const auto *ids = static_cast<const std::uint32_t *>(layer.buffer);
    const unsigned rows = layer.inferDims.d[0], columns = layer.inferDims.d[1];
    std::vector<Box> extents(classes, Box{INFINITY, INFINITY, 0, 0});
    for (unsigned row = 0; row < rows; ++row)
        for (unsigned column = 0; column < columns; ++column)
            if (const auto id = ids[row * columns + column]; id < classes) {
                Box &box = extents[id];
                box = {std::min<float>(box.left, column), std::min<float>(box.top, row),
                       std::max<float>(box.right, column + 1), std::max<float>(box.bottom, row + 1)};
            }
    for (unsigned id = 0; id < classes; ++id) {
        if (!extents[id].right) continue;
        Object object = object_at(extents[id], 1);
        paint(object, extents[id], [=](float x, float y) {
            return ids[static_cast<unsigned>(y) * columns + static_cast<unsigned>(x)] == id ? 1.f : 0.f;
        });
        object.classId = id;
        object.detectionConfidence = 1;
        objects.push_back(object);
    }
}

}  // namespace

extern "C" bool NvDsInferParseEnginery(const Layers &layers, const NvDsInferNetworkInfo &network,
                                       const NvDsInferParseDetectionParams &params,
                                       std::vector<Object> &objects) {
    if (const auto *map = find(layers, "class_map", INT32)) {
        parse_class_map(*map, params.numClassesConfigured, objects);
        return true;
    }
    if (parse_objects(layers, network.width, network.height, params, objects)) return true;
    std::fputs("This engine gives no masks, keypoints, angles or class map. Use the bundle's own.\n", stderr);
    return false;
}

// The compiler holds the function to the type that nvinfer calls it by.
[[maybe_unused]] static const NvDsInferInstanceMaskParseCustomFunc kChecked = NvDsInferParseEnginery;
