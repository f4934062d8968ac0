"""Makes small models of transformers' architectures, whose results vary with the photo.

    python benchmarks/transformers_models.py OUT PHOTO... [--only NAME,NAME]

Run it in an interpreter that has transformers. The weights are random. Batch norms take their statistics from
the photos, and the last layer is scaled so that every class wins somewhere and a few queries are detections.
"""

import argparse
from pathlib import Path

import torch
import transformers as t
from PIL import Image

CLASSES = ("sky", "road", "person", "car", "tree", "dog", "sign")
SIZE = {"height": 128, "width": 160}
SQUARE = {"height": 128, "width": 128}
_VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
_DETR = {
    "d_model": 64,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "num_queries": 30,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}


def _resnet(stages, config=t.ResNetConfig):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 24, 32, 48], "depths": [1] * 4, "layer_type": "basic"}
    return config(**sizes, out_indices=stages)


def _detr(config, stages, **more):
    return config(**_DETR, backbone_config=_resnet(stages), **more)


# Each gives the model's class, its config and its image processor.
MODELS = {
    "segformer": lambda: (
        t.SegformerForSemanticSegmentation,
        t.SegformerConfig(hidden_sizes=[16, 32, 40, 64], depths=[1] * 4, decoder_hidden_size=32),
        t.SegformerImageProcessor(size=SIZE),
    ),
    "upernet": lambda: (
        t.UperNetForSemanticSegmentation,
        t.UperNetConfig(backbone_config=_resnet([1, 2, 3, 4]), hidden_size=32, use_auxiliary_head=False),
        t.SegformerImageProcessor(size=SIZE),
    ),
    "dpt": lambda: (
        t.DPTForSemanticSegmentation,
        t.DPTConfig(
            **_VIT | {"num_hidden_layers": 4},
            image_size=128,
            backbone_out_indices=[0, 1, 2, 3],
            neck_hidden_sizes=[16, 24, 32, 48],
            fusion_hidden_size=24,
            use_auxiliary_head=False,
        ),
        t.DPTImageProcessor(size=SQUARE),
    ),
    "mobilevit": lambda: (
        t.MobileViTForSemanticSegmentation,
        t.MobileViTConfig(
            hidden_sizes=[32, 40, 48],
            neck_hidden_sizes=[16, 16, 24, 32, 40, 48, 64],
            expand_ratio=2.0,
            output_stride=16,
            aspp_out_channels=32,
            image_size=128,
        ),
        t.MobileViTImageProcessor(size=SQUARE, do_center_crop=False),
    ),
    "rt_detr": lambda: (
        t.RTDetrForObjectDetection,
        t.RTDetrConfig(
            backbone_config=_resnet([2, 3, 4], t.RTDetrResNetConfig),
            encoder_in_channels=[24, 32, 48],
            encoder_hidden_dim=64,
            decoder_in_channels=[64] * 3,
            hidden_expansion=0.5,
            **_DETR,
        ),
        t.RTDetrImageProcessor(size=SIZE),
    ),
    "yolos": lambda: (
        t.YolosForObjectDetection,
        t.YolosConfig(**_VIT, image_size=[96, 128], num_detection_tokens=30),
        t.YolosImageProcessor(size=SIZE),
    ),
    "conditional_detr": lambda: (
        t.ConditionalDetrForObjectDetection,
        _detr(t.ConditionalDetrConfig, [4]),
        t.ConditionalDetrImageProcessor(size=SIZE),
    ),
    "deformable_detr": lambda: (
        t.DeformableDetrForObjectDetection,
        _detr(t.DeformableDetrConfig, [2, 3, 4]),
        t.DeformableDetrImageProcessor(size=SIZE),
    ),
    "deit": lambda: (
        t.DeiTForImageClassification,
        t.DeiTConfig(**_VIT, image_size=96),
        t.DeiTImageProcessor(size={"height": 112, "width": 112}, crop_size={"height": 96, "width": 96}),
    ),
    "multi_label": lambda: (
        t.ViTForImageClassification,
        t.ViTConfig(**_VIT, image_size=128, problem_type="multi_label_classification"),
        t.ViTImageProcessor(size=SQUARE),
    ),
}


def make(name, folder, photos):
    torch.manual_seed(0)
    architecture, config, processor = MODELS[name]()
    config.id2label = dict(enumerate(CLASSES))
    config.label2id = {label: at for at, label in enumerate(CLASSES)}
    model = architecture(config).eval()
    pixels = processor(
        [Image.open(photo).convert("RGB") for photo in photos], return_tensors="pt"
    ).pixel_values
    with torch.no_grad():
        _enliven(model, pixels)
        _spread_classes(model, pixels)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _enliven(model, pixels):
    """As the library initialises them, layers pass on next to nothing of the photo, and queries are alike."""
    for name, tensor in model.named_parameters():
        if any(part in name for part in ("query_position", "detection_tokens")):
            tensor.normal_()
        elif tensor.dim() in (2, 4) and name.endswith("weight"):
            tensor.normal_(std=(0.3 if "bbox" in name else 1) * tensor[0].numel() ** -0.5)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1
    model(pixels)
    model.eval()


def _spread_classes(model, pixels):
    ran = []
    layers = (module for module in model.modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d))
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.append(layer)) for layer in layers]
    result = model(pixels)
    for hook in hooks:
        hook.remove()
    logits = result.logits.movedim(1, -1) if result.logits.dim() == 4 else result.logits
    logits = logits.flatten(0, -2)
    last = next(layer for layer in reversed(ran) if len(layer.weight) == logits.shape[1])
    gain = 3 / logits.std(0)
    last.weight *= gain.reshape(-1, *[1] * (last.weight.dim() - 1))
    last.bias.copy_((last.bias - logits.mean(0)) * gain)
    if "pred_boxes" in result:
        last.bias[: len(CLASSES)] -= 5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--only", default=",".join(MODELS))
    args = parser.parse_args()
    for each in args.only.split(","):
        make(each, args.out / each, args.photos)
