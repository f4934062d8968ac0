"""Makes Ultralytics checkpoints of each version and task that find something in photos, and their exports.

VISION_PYTHON benchmarks/ultralytics_models.py CORPUS FOLDER [NAME...]      # a NAME such as yolo11n-pose.pt

The corpus' trained YOLO11n and YOLOv8n-seg are loaded back into their architectures, so models that share
their trunk and box layers really detect COCO's classes. All other layers are random, with statistics from
photos and biases that let a few objects through. Their results mean nothing, but depend on the photo.
"""

import copy
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_SETTINGS = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)

import cv2
import numpy as np
import onnx
import torch
import ultralytics
from torch import nn
from ultralytics.cfg import get_cfg
from ultralytics.data.augment import LetterBox, classify_transforms
from ultralytics.nn import tasks
from ultralytics.utils import YAML

V5, V8, V11 = "yolov5n_fp16", "yolov8n_seg_dynamic_int8", "yolo11n_dynamic_int8"
COCO = YAML.load(ultralytics.utils.ROOT / "cfg/datasets/coco.yaml")["names"]
OBJECTS_A_PHOTO = 12


class Recipe(NamedTuple):
    architecture: str
    donor: str | None
    """The trained model whose layers it takes, from the first on and as far as they fit."""
    size: int = 320
    classes: tuple[int, ...] = tuple(COCO)
    """Those of COCO's that it keeps, as fine-tuning would."""
    exports: tuple[str, ...] = ()
    """Those besides the plain one."""


EVERY = ("dynamic", "nms", "half")
RECIPES = {
    "yolo11n": Recipe("yolo11n", V11, 640),
    "yolov8n": Recipe("yolov8n", V8, exports=EVERY),
    "yolov8n-seg": Recipe("yolov8n-seg", V8, exports=EVERY),
    "yolo11n-pose": Recipe("yolo11n-pose", V11, classes=(0,), exports=("dynamic", "nms")),
    "yolo11n-obb": Recipe("yolo11n-obb", V11, classes=(0, 2, 56), exports=("dynamic", "nms")),
    "yolo11n-cls": Recipe("yolo11n-cls", V11, 224, tuple(range(10)), ("dynamic",)),
    "yolo26n": Recipe("yolo26n", V11, exports=("end2end", "end2end-dynamic")),
    "yolo26n-seg": Recipe("yolo26n-seg", V11, exports=("end2end",)),
    "yolo26n-pose": Recipe("yolo26n-pose", V11, classes=(0,), exports=("end2end",)),
    "yolo26n-obb": Recipe("yolo26n-obb", V11, classes=(0, 2, 56), exports=("end2end",)),
    "yolov8n-rtdetr": Recipe("yolov8n-rtdetr", V8, exports=("dynamic",)),
    "yolov10n": Recipe("yolov10n", V8, exports=("end2end",)),
    "yolov5nu": Recipe("yolov5n", V5),
    "yolo12n": Recipe("yolo12n", V11),
    "yolo11n-seg": Recipe("yolo11n-seg", V11, classes=(0, 56)),
    "yolo26n-cls": Recipe("yolo26n-cls", V11, 224, tuple(range(10))),
    "rtdetr-l": Recipe("rtdetr-l", None),
}
EXPORTS: dict[str, dict[str, Any]] = {
    "dynamic": {"dynamic": True},
    "nms": {"nms": True},
    "half": {"half": True},
    "end2end": {"nms": False},
    "end2end-dynamic": {"nms": False, "dynamic": True},
}
NETWORKS = {
    "seg": ("segment", tasks.SegmentationModel),
    "pose": ("pose", tasks.PoseModel),
    "obb": ("obb", tasks.OBBModel),
    "cls": ("classify", tasks.ClassificationModel),
    "rtdetr": ("detect", tasks.RTDETRDetectionModel),
}


@cache
def trained(corpus: Path, donor: str | None) -> dict[str, torch.Tensor]:
    """An export's weights in float32, by their names in the network. Its batch norms are folded in."""
    if donor is None:
        return {}
    tensors = onnx.load(corpus / "vision" / f"{donor}.onnx").graph.initializer
    arrays = {each.name: onnx.numpy_helper.to_array(each).astype(np.float32) for each in tensors}
    for name in [name.removesuffix("_quantized") for name in arrays if name.endswith("_quantized")]:
        arrays[name] = (arrays[f"{name}_quantized"] - arrays[f"{name}_zero_point"]) * arrays[f"{name}_scale"]
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


@cache
def photos(corpus: Path, stretched: bool) -> torch.Tensor:
    files = sorted((corpus / "coco/yolo/images/train2017").glob("*.jpg"))[:12]
    fit = LetterBox((320, 320), scale_fill=stretched)
    pictures = np.stack([fit(image=cv2.imread(str(file)))[..., ::-1] for file in files])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255


def take_weights(network: nn.Module, weights: dict[str, torch.Tensor]) -> set[nn.Module]:
    """Fills the trunk's layers while they fit, and if all do, the head's branches that fit. Returns them."""
    taken: set[nn.Module] = set()

    def take(part: nn.Module, prefix: str) -> bool:
        convolutions = {
            name: each
            for name, each in part.named_modules(prefix=prefix)
            if isinstance(each, nn.modules.conv._ConvNd)
        }
        shapes = {f"{name}.weight": each.weight.shape for name, each in convolutions.items()}
        theirs = {key: each.shape for key, each in weights.items() if key.startswith(f"{prefix}.")}
        if shapes != {key: shape for key, shape in theirs.items() if key.endswith(".weight")}:
            return False
        for name, convolution in convolutions.items():
            convolution.weight.copy_(weights[f"{name}.weight"])
            norm = getattr(network.get_submodule(name.rpartition(".")[0]), "bn", None)
            if norm:
                norm.running_mean.zero_()
                norm.running_var.fill_(1 - norm.eps)
            (norm or convolution).bias.copy_(weights[f"{name}.bias"])
        taken.update(part.modules())
        return True

    *trunk, head = network.model
    if weights and all(take(layer, f"model.{at}") for at, layer in enumerate(trunk)):
        for name, branch in head.named_children():
            if name != "dfl" and any(isinstance(each, nn.Conv2d) for each in branch.modules()):
                take(branch, f"model.{len(trunk)}.{name}")
    return taken


def run_with(network: nn.Module, hooks: dict[nn.Module, Callable[..., Any]], pictures: torch.Tensor) -> None:
    handles = [module.register_forward_hook(hook) for module, hook in hooks.items()]
    network(pictures)
    for handle in handles:
        handle.remove()


def set_statistics(norm: nn.BatchNorm2d, given: tuple[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
    """Keeps the activation almost straight. A random network that bends more amplifies every rounding."""
    norm.running_var.copy_(given[0].var((0, 2, 3)))
    norm.running_mean.copy_(given[0].mean((0, 2, 3)))
    norm.weight.fill_(0.5)
    norm.bias.fill_(1.0)
    return norm.forward(given[0])


def spreading(deviation: float, mean: float = 0.0, above: float | None = None) -> Callable[..., torch.Tensor]:
    """A hook that gives each of a last layer's channels this spread.

    With `above`, that share of most photos' places has a best score of more than a quarter.
    """

    def hook(layer: Any, given: tuple[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
        def channels() -> torch.Tensor:
            result = layer.forward(given[0])
            return (result if isinstance(layer, nn.Linear) else result.movedim(1, -1)).flatten(0, -2)

        layer.weight.normal_()
        layer.weight.mul_((deviation / channels().std(0)).view(-1, *[1] * (layer.weight.dim() - 1)))
        layer.bias.add_(mean - channels().mean(0))
        if above:
            cuts = channels().amax(1).view(len(given[0]), -1).quantile(1 - above, dim=1)
            layer.bias.sub_(cuts.quantile(0.25) - torch.tensor(0.25).logit())
        return layer.forward(given[0])

    return hook


def last_layers(head: Any) -> Iterator[tuple[nn.Module, Callable[..., torch.Tensor]]]:
    if hasattr(head, "linear"):
        yield head.linear, spreading(2)
    elif hasattr(head, "dec_score_head"):
        yield head.enc_score_head, spreading(1)
        yield head.dec_score_head[-1], spreading(1.5, above=OBJECTS_A_PHOTO / head.num_queries)
        yield head.enc_bbox_head.layers[-1], spreading(0.3)
        yield head.dec_bbox_head[-1].layers[-1], spreading(0.2)
    else:
        for level in range(head.nl):
            places = (320 / float(head.stride[level])) ** 2
            yield head.cv2[level][-1], spreading(0.5, 3) if head.reg_max == 1 else spreading(1)
            yield head.cv3[level][-1], spreading(1.5, above=OBJECTS_A_PHOTO / head.nl / places)
            if hasattr(head, "cv4"):
                last = head.cv4_kpts[level] if hasattr(head, "cv4_kpts") else head.cv4[level][-1]
                yield last, spreading(1)


def keep_classes(head: Any, classes: tuple[int, ...]) -> None:
    for branch in head.cv3:
        last = branch[-1]
        last.weight, last.bias = (nn.Parameter(each[list(classes)]) for each in (last.weight, last.bias))
        last.out_channels = len(classes)
    head.no, head.nc = head.no - head.nc + len(classes), len(classes)


@torch.no_grad()
def checkpoint(recipe: Recipe, corpus: Path) -> dict[str, Any]:
    """What training leaves in best.pt."""
    torch.manual_seed(0)
    kind = next((NETWORKS[word] for word in recipe.architecture.split("-") if word in NETWORKS), None)
    task, maker = kind or ("detect", tasks.DetectionModel)
    has_donor_head = task != "classify" and recipe.architecture.startswith(("yolo11", "yolov8"))
    classes = len(COCO) if has_donor_head else len(recipe.classes)
    network = maker(f"{recipe.architecture}.yaml", nc=classes, verbose=False).eval()
    head = network.model[-1]
    taken = take_weights(network, trained(corpus, recipe.donor))
    if classes != len(recipe.classes):
        keep_classes(head, recipe.classes)
    hooks = {each: set_statistics for each in network.modules() if isinstance(each, nn.BatchNorm2d)}
    hooks |= dict(last_layers(head))
    pictures = photos(corpus, stretched="rtdetr" in recipe.architecture)
    run_with(network, {each: hook for each, hook in hooks.items() if each not in taken}, pictures)
    if hasattr(head, "proto") and head.proto not in taken:
        # Prototypes that are all well above zero would make each mask empty or full.
        head.proto.cv3.bn.weight.fill_(1.0)
        head.proto.cv3.bn.bias.fill_(-0.4)
    for name in dict(head.named_children()):
        if name.startswith("one2one_"):
            setattr(head, name, copy.deepcopy(getattr(head, name.removeprefix("one2one_"))))
    arguments = get_cfg(overrides={"task": task, "imgsz": recipe.size, "data": "coco.yaml"})
    network.names = {at: COCO[number] for at, number in enumerate(recipe.classes)}
    network.args, network.yaml["nc"] = dict(arguments), len(recipe.classes)
    if task == "classify":
        network.transforms = classify_transforms(recipe.size)
    stripped = {"epoch": -1, "ema": None, "optimizer": None, "version": ultralytics.__version__}
    return {"model": network.half(), "train_args": vars(arguments), **stripped}


def export(file: Path, target: Path, **options: Any) -> None:
    """Ultralytics writes beside the checkpoint, under its name."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        (link := Path(folder, file.name)).symlink_to(file)
        Path(ultralytics.YOLO(link).export(format="onnx", **options)).replace(target)


def main(corpus: Path, folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, recipe in RECIPES.items():
        variants = {f"{name}.onnx": {}} | {f"{name}-{each}.onnx": EXPORTS[each] for each in recipe.exports}
        wanted = [file for file in variants if not names or file in names]
        weights = folder / f"{name}.pt"
        if not names or weights.name in names or (wanted and not weights.exists()):
            torch.save(checkpoint(recipe, corpus), weights)
        for file in wanted:
            export(weights, folder / file, **variants[file])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), sys.argv[3:])
