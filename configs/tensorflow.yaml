# TensorFlow and Keras models. Paths are relative to this file. docs/guides/tensorflow.md is the guide.
models:
  detector:
    # An SSD of the Object Detection API: a frozen graph, a SavedModel, or what tf2onnx made of either.
    # Its size, normalisation, classes, anchors and thresholds are read from the graph.
    source: ssd_mobilenet_v2/saved_model
    batch: {min: 1, max: 4}
    precision: fp16

  classifier:
    source:
      path: classifier.h5              # or .keras; Keras 2 and Keras 3 files both load
      # layers: my_layers.py           # defines your own layers
      # allow_pickle: true             # lets Lambda layers run their code
    inputs: {input_1: {layout: nchw}}  # the engine takes NCHW, though the model is NHWC
    preprocess: {resize: crop, mean: 127.5, std: 127.5}
    calibration: {data: images/}       # for int8
    precision: [fp16, int8]

  served:
    source:
      path: export/1                   # a SavedModel
      tags: serve
      signature: serving_default
      # python: .venv/bin/python       # an environment with the model's own TensorFlow, and tf2onnx

  embedder:
    source:
      path: model.ckpt-2000.meta       # a TF1 checkpoint
      pin: {temperature: 1.0}          # training switches and dropout rates are pinned without this
    inputs: {input: {shape: [160, 160, 3]}}  # without the batch
    outputs: [embeddings]              # a training graph must name them; `:0` is optional

targets:
  desktop: {tensorrt: rtx}
