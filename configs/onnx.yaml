# An ONNX file. Paths are relative to this file. docs/guides/onnx.md is the guide.
models:
  detector:
    source: model.onnx               # external data is found beside it
    inputs: {images: {shape: [3, 640, 640]}}  # without the batch; only for sizes that the model leaves open
    # outputs: [output0]             # tensors or nodes; default: the model's own
    batch: {min: 1, opt: 4, max: 8}  # a file exported at batch 1 is made batchable
    preprocess: {resize: letterbox, color: rgb, std: 255}
    # detection: {head: yolov8, score: 0.25, iou: 0.45, max: 100}  # appends decoding and NMS
    calibration: {data: images/}     # for int8
    precision: [fp16, int8]

targets:
  desktop: {tensorrt: rtx}
