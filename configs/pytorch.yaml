# PyTorch networks. Paths are relative to this file. docs/guides/pytorch.md is the guide.
models:
  classifier:
    source:
      path: nets.py                  # or `module: my_package.nets`
      factory: build                 # a function or class that gives the nn.Module
      args: {classes: 10}
      weights: best.pt               # a state dict, a checkpoint that holds one, or safetensors
      # weights_key: ema             # where the checkpoint holds several
      # ignore_weights: [aux_head.*] # tensors that served only in training
      # python: .venv/bin/python     # the network's own environment
    inputs: {image: {shape: [3, 224, 224]}}  # without the batch
    outputs: [logits]                # names a result that has no name of its own
    batch: {min: 1, opt: 4, max: 8}
    preprocess: {resize: crop, mean: [123.675, 116.28, 103.53], std: [58.395, 57.12, 57.375]}
    calibration: {data: images/}     # for int8
    precision: [fp16, int8]

  encoder:
    source: encoder.pt2              # from torch.export.save; it states its inputs' types and fixed sizes
    inputs:
      input_ids: {shape: [length], range: [0, 30521]}  # `range` bounds the ids that the checks generate
      attention_mask: {shape: [length]}
    axes: {length: {min: 4, opt: 64, max: 256}}
    precision: fp16

targets:
  desktop: {tensorrt: rtx}
