import numpy as np
from PIL import Image

from converters.predictor.decoding import decode
from converters.predictor.preprocessing import Preprocessing


def classes_at(logits, size):
    return np.argmax([Image.fromarray(plane).resize(size, Image.BILINEAR) for plane in logits], 0)


def test_a_class_map_has_the_borders_of_logits_enlarged_to_the_photo():
    logits = np.random.default_rng(0).normal(0, 3, (5, 8, 10)).astype(np.float32)
    size, photo = (40, 32), (210, 150)
    outputs = {
        "class_map": classes_at(logits, size).astype(np.int32),
        "class_scores": np.exp(logits) / np.exp(logits).sum(0),
    }
    placement, wanted = Preprocessing().place(photo, size), classes_at(logits, photo)

    def agreement(*names):
        prediction = decode(
            {name: outputs[name] for name in names}, {name: name for name in names}, placement
        )
        return (prediction.class_map == wanted).mean()

    assert agreement("class_map") < 0.92 and agreement("class_map", "class_scores") > 0.99
