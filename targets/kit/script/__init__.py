"""This is the standalone builder, which every kit carries as `builder/`.

It runs on the board: Python 3.6 or later, `tensorrt`, numpy and the CUDA driver, and nothing else of ours
but `converters.predictor`, which lies inside it there.
"""
