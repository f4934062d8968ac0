"""An Ultralytics user's program, on a FAKE of the GPU: behind its header, the engine is an ONNX file."""

import json
import sys
from pathlib import Path

import onnxruntime
import torch
from ultralytics import YOLO
from ultralytics.nn.backends.tensorrt import TensorRTBackend


def load_model(self, file):
    offset, metadata = self.engine_header(file)
    self.apply_metadata(metadata)
    self.model = onnxruntime.InferenceSession(Path(file).read_bytes()[offset:])


def forward(self, images):
    names = sorted(output.name for output in self.model.get_outputs())
    return [torch.from_numpy(array) for array in self.model.run(names, {"images": images.numpy()})]


TensorRTBackend.load_model, TensorRTBackend.forward = load_model, forward
engine, photo, out = sys.argv[1:]
(result,) = YOLO(engine).predict(photo, conf=0.05, device="cpu")
found = {"rows": result.boxes.data.tolist(), "names": result.names, "masks": len(result.masks or ())}
Path(out).write_text(json.dumps(found))
