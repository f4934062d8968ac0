"""`python -m pipelines.example.train` draws the example's pictures, trains its network and exports it.

The pictures are generated, so their labels are exact. Needs the `torch` extra.
"""

import math
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from PIL import Image, ImageDraw
from torch import nn

HERE = Path(__file__).parent
CLASSES = ("circle", "triangle", "square", "star", "cross", "ring")
SIDE = 32
MEAN = STD = 127.5


def outline(shape: str) -> list[tuple[float, float]]:
    """The corners as (angle, radius), in turns and shares of the size."""
    if shape == "star":
        return [(corner / 10, 1 if corner % 2 else 0.45) for corner in range(10)]
    if shape == "cross":
        return [
            (arm / 4 + turn, reach)
            for arm in range(4)
            for turn, reach in ((-0.05, 1), (0.05, 1), (0.125, 0.44))
        ]
    corners = {"triangle": 3, "square": 4}.get(shape, 40)
    return [(corner / corners, 1) for corner in range(corners)]


def draw(shape: str, rng: np.random.Generator) -> Image.Image:
    """One shape on a blotchy ground, behind a few stray lines."""
    large = 4 * SIDE
    ground = rng.integers(0, 256, 3) * 0.7 + rng.integers(0, 77, (3, 3, 3))
    picture = Image.fromarray(ground.astype(np.uint8)).resize((large, large), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    colour = tuple(int(value) for value in (ground.mean((0, 1)) + rng.integers(40, 216, 3)) % 256)
    size, turn = rng.uniform(0.2, 0.42) * large, rng.random()
    x, y = rng.uniform(size, large - size, 2)
    angles = [(math.tau * (angle + turn), size * reach) for angle, reach in outline(shape)]
    corners = [(x + reach * math.cos(angle), y + reach * math.sin(angle)) for angle, reach in angles]
    if shape == "ring":
        pen.ellipse((x - size, y - size, x + size, y + size), outline=colour, width=int(size / 3))
    else:
        pen.polygon(corners, fill=colour)
    for _ in range(4):
        pen.line(rng.integers(0, large, 4).tolist(), fill=tuple(rng.integers(0, 256, 3).tolist()), width=4)
    return picture.resize((SIDE, SIDE), Image.Resampling.BOX)


def pictures(count: int, seed: int) -> list[tuple[Image.Image, int]]:
    rng = np.random.default_rng(seed)
    return [(draw(CLASSES[index % len(CLASSES)], rng), index % len(CLASSES)) for index in range(count)]


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 48, 2), (48, 48, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, len(CLASSES)))


def train(epochs: int = 6, batch: int = 64) -> nn.Sequential:
    torch.manual_seed(0)
    images, labels = zip(*pictures(12_000, seed=0), strict=True)
    inputs = (
        torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) - MEAN
    ) / STD
    targets, model = torch.tensor(labels), network()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.01, total_steps=epochs * math.ceil(len(labels) / batch)
    )
    for epoch in range(epochs):
        for chosen in torch.randperm(len(labels)).split(batch):
            loss = nn.functional.cross_entropy(model(inputs[chosen]), targets[chosen])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    return model.eval()


def export(model: nn.Module, path: Path) -> None:
    example, batch = torch.zeros(2, 3, SIDE, SIDE), {0: torch.export.Dim("batch")}
    program = torch.onnx.export(
        model, (example,), input_names=["image"], output_names=["logits"], dynamic_shapes=(batch,)
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of whoever ran this
    ir.save(program.model, path)


def save_data(name: str, count: int, seed: int) -> list[str]:
    """Writes a folder of pictures, and returns the lines of a labelled list of them."""
    shutil.rmtree(HERE / name, ignore_errors=True)
    (HERE / name).mkdir()
    lines = []
    for index, (picture, label) in enumerate(pictures(count, seed)):
        picture.save(HERE / name / f"{index:03}.png")
        lines.append(f"{name}/{index:03}.png {label}\n")
    return lines


def main() -> None:
    export(train(), HERE / "shapes.onnx")
    save_data("calibration", 102, seed=1)
    (HERE / "validation.txt").write_text("".join(save_data("validation", 120, seed=2)))
    (HERE / "labels.txt").write_text("".join(f"{name}\n" for name in CLASSES))


if __name__ == "__main__":
    main()
