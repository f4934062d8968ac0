"""Runs in the vision interpreter. It saves small models, loads them, and writes outcomes.json."""

import argparse
import json
import shutil
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[3])

import numpy as np
import timm
import torch
import transformers as t
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks import transformers_models
from converters.errors import EngineryError, Unsupported
from converters.families.loaders import timm as timm_loader
from converters.families.loaders import transformers as transformers_loader
from converters.families.loaders.image_processor import read_recipe
from converters.predictor.preprocessing import Preprocessing
from converters.pytorch.messages import Model

FOLDER = Path(sys.argv[1])
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PHOTOS = [
    Image.fromarray(np.random.default_rng(at).integers(0, 256, (6, 6, 3), np.uint8)).resize(
        size, Image.BICUBIC
    )
    for at, size in enumerate([(400, 300), (300, 450)])
]
outcomes = {}


def load(case, loader, same_as=None, **keys):
    """`same_as` is the library's own network, which the loaded one is compared with."""
    source = Model("family", None, None, None, [], None, {}, None, None, [], False, "auto")
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    try:
        network, warnings, card, *_ = loader.load(source._replace(**keys))
    except EngineryError as error:
        outcomes[case] = {"error": str(error)}
        return
    picture = torch.randn(1, card["shape"][0], *keys.get("size", card["shape"][1:]))
    result = network.eval()(picture)
    result = {"output": result} if torch.is_tensor(result) else result
    outcomes[case] = card | {"warnings": warnings, "outputs": {k: list(v.shape) for k, v in result.items()}}
    if same_as:
        outcomes[case]["same"] = torch.allclose(next(iter(result.values())), same_as(picture), atol=1e-6)


def difference(preprocess, shape, transform):
    """The largest difference from the library's input, in grey levels."""
    worst = 0
    for photo in PHOTOS:
        sample = np.empty(shape, np.float32)
        Preprocessing.of(preprocess).fill(sample, photo)
        levels = np.abs(sample - transform(photo).numpy()) * np.array(preprocess["std"])[:, None, None]
        worst = max(worst, float(levels.max()))
    return worst


def timm_cases():
    saved = FOLDER / "timm"
    network = timm.create_model("test_resnet", num_classes=3).eval()
    network.pretrained_cfg.update(input_size=(3, 64, 64), crop_mode="squash", crop_pct=0.8)
    timm.models._hub.save_for_hf(network, saved, {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    load("timm folder", timm_loader, network, path=saved / "config.json")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    card = outcomes["timm folder"]
    card["difference"] = difference(card["preprocess"], card["shape"], transform)
    load("timm random head", timm_loader, path=saved, args={"num_classes": 9})
    load("timm backbone", timm_loader, path=saved, args={"num_classes": 0})
    weights = saved / "model.safetensors"
    load("timm own weights", timm_loader, network, name="timm:test_resnet", weights=weights)
    load("timm other weights", timm_loader, name="timm:test_byobnet", weights=weights)
    load("timm misspelt", timm_loader, name="timm:resnet1B")
    load("timm wrong tag", timm_loader, name="timm:resnet18.a9_in1k")

    plain, averaged = (timm.create_model("test_vit", num_classes=5).eval() for _ in range(2))
    options = argparse.Namespace(model="test_vit", num_classes=5, crop_pct=0.9, model_ema=True, mean=[0.25])
    states = {"state_dict": plain.state_dict(), "state_dict_ema": averaged.state_dict()}
    torch.save({"arch": "test_vit", "args": options, **states}, FOLDER / "model_best.pth.tar")
    load("timm training", timm_loader, averaged, path=FOLDER / "model_best.pth.tar")
    averaged.set_input_size((96, 128))
    load("timm resized", timm_loader, averaged, path=FOLDER / "model_best.pth.tar", size=(96, 128))


def save(name, model, processor=True):
    model.eval().save_pretrained(FOLDER / name)
    if processor:
        t.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(FOLDER / name)
    return FOLDER / name


def variant(name, folder, **keys):
    shutil.copytree(folder, FOLDER / name)
    config = FOLDER / name / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    return FOLDER / name


def transformers_cases():
    def vit(**keys):
        return t.ViTForImageClassification(t.ViTConfig(**VIT, image_size=32, **keys)).eval()

    def run(case, same_as=None, **keys):
        load(case, transformers_loader, same_as, **keys)

    model, five = vit(id2label={0: "cat", 2: "dog", 3: "eel"}), vit(num_labels=5)
    folder = save("vit", model)
    run("classifier", lambda x: model(x).logits, path=folder)
    run("resized", lambda x: model(x, interpolate_pos_encoding=True).logits, path=folder, size=(48, 64))
    multi = variant("multi", folder, problem_type="multi_label_classification")
    run("multi-label", lambda x: model(x).logits.sigmoid(), path=multi)
    torch.save({"epoch": 3, "model": five.state_dict()}, FOLDER / "five.pt")
    run("own weights", lambda x: five(x).logits, path=folder, weights=FOLDER / "five.pt")
    backbone = save("backbone", t.ViTModel(model.config, add_pooling_layer=False))
    run("backbone", path=backbone)
    run("random head", path=variant("headless", backbone, architectures=["ViTForImageClassification"]))
    run("left over", path=variant("shallow", folder, num_hidden_layers=0))
    run("text", path=save("bert", t.BertModel(t.BertConfig(**VIT, vocab_size=8)), processor=False))
    bare = save("bare", five, processor=False)
    run("no processor", path=bare)
    run("no processor, with inputs", path=bare, size=(32, 32))

    pickled = variant("pickled", folder)
    state = load_file(pickled / "model.safetensors")
    torch.save(state | {"note": shutil.ReadError()}, pickled / "pytorch_model.bin")
    run("pickled", path=pickled / "pytorch_model.bin")
    sharded = variant("sharded", folder)
    (sharded / "model.safetensors").unlink()
    places = {name: f"model-0000{at % 2}-of-00002.safetensors" for at, name in enumerate(state)}
    for shard in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == shard}, sharded / shard)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    run("sharded", lambda x: model(x).logits, path=sharded)

    name = "OwnForImageClassification"
    code = {"AutoModelForImageClassification": f"own.{name}"}
    own = variant("own", folder, architectures=[name], auto_map=code)
    (own / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(FOLDER / 'ran')!r}).touch()\n"
        f"class {name}(transformers.ViTForImageClassification): pass\n"
    )
    run("own code", path=own)
    outcomes["own code"]["ran"] = (FOLDER / "ran").exists()
    run("own code, trusted", lambda x: model(x).logits, path=own, trust_remote_code=True)

    for at, photo in enumerate(PHOTOS):
        photo.save(FOLDER / f"{at}.png")
    for name in ("yolos", "conditional_detr", "segformer"):
        transformers_models.make(name, FOLDER / name, sorted(FOLDER.glob("?.png")))
        run(name, path=FOLDER / name)


def processor_cases():
    square = {"height": 64, "width": 64}
    processors = {
        "ConvNeXt": t.ConvNextImageProcessor(size={"shortest_edge": 224}, crop_pct=0.875),
        "DeiT": t.DeiTImageProcessor(size={"height": 80, "width": 80}, crop_size=square),
        "MobileViT": t.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=square),
        "EfficientNet": t.EfficientNetImageProcessor(size=square, resample=2),
        "padded": t.RTDetrImageProcessor(
            size={"max_height": 72, "max_width": 72}, do_pad=True, pad_size={"height": 72, "width": 72}
        ),
        "DETR": t.DetrImageProcessor(size={"shortest_edge": 90, "longest_edge": 150}),
        "unsized": t.ViTImageProcessor(do_resize=False),
    }
    for name, processor in processors.items():
        try:
            shape, preprocess, warnings = read_recipe(processor)
        except Unsupported as reason:
            outcomes[name] = {"error": str(reason)}
            continue
        outcomes[name] = {"shape": shape, "preprocess": preprocess, "warnings": warnings}
        if name != "DETR":
            outcomes[name]["difference"] = difference(
                preprocess,
                shape,
                lambda photo, run=processor: run(photo, return_tensors="pt").pixel_values[0],
            )


torch.manual_seed(0)
torch.set_num_threads(1)
with torch.no_grad():
    timm_cases()
    transformers_cases()
    processor_cases()
(FOLDER / "outcomes.json").write_text(json.dumps(outcomes))
