"""torchvision's detectors select boxes image by image. This package gives them one batched head."""
