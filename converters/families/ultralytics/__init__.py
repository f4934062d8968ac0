"""This package reads what Ultralytics' checkpoints and ONNX files state. None of it imports Ultralytics."""
