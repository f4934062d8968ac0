# A Caffe network. Paths are relative to this file. docs/guides/caffe.md is the guide.
models:
  faces:
    source:
      path: deploy.prototxt          # or a train_val file
      weights: weights.caffemodel
      # python: caffe/bin/python     # a pycaffe, to check the export against Caffe itself
      # layers: [my_layers.py]       # converters for your own layers
      # ignore_fields: [forward_type]  # a fork's fields that have no effect on the result
    # inputs: {data: {shape: [3, 240, 320]}}  # without the batch; overrides the file's sizes
    # outputs: [scores, boxes]       # blobs or layers; default: the blobs that no layer reads
    batch: {min: 1, opt: 2, max: 4}  # the batch in the file binds nothing
    preprocess: {resize: stretch, color: bgr, mean: [104, 117, 123]}
    calibration: {data: images/}     # for int8
    precision: [fp16, int8]

targets:
  desktop: {tensorrt: rtx}
  # accelerator: {board: nvdla}      # gets the calibration cache and NVDLA's table
