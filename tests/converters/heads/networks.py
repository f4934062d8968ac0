"""These small networks end as the exports of real detectors do, and find something in noise."""

import numpy as np
import onnx

from tests.converters.cleanup.graphs import write_graph

HEIGHT, WIDTH, CLASSES, WEIGHTS, POINTS = 64, 96, 3, 8, 4
STRIDES = (8, 16, 32)
ANY_SIZE = {
    "inputs": {"x": {"shape": [3, "h", "w"]}},
    "axes": {"h": {"min": 32, "max": HEIGHT}, "w": {"min": 32, "max": WIDTH}},
}


def pictures(count, height=HEIGHT, width=WIDTH):
    """Each 8 × 8 patch has one colour, so that the cells' scores are far apart."""
    patches = np.random.default_rng(1).normal(0, 1.5, (count, 3, height // 8, width // 8))
    return {"x": np.float32(patches.repeat(8, 2).repeat(8, 3))}


def cells(height=HEIGHT, width=WIDTH, strides=STRIDES):
    """Each row's x, y and stride."""
    return np.float32([(x, y, s) for s in strides for y, x in np.ndindex(height // s, width // s)])


def network(path, bias, ending, outputs, *, strides=STRIDES, dynamic=False, metadata=None, **constants):
    """`c8` and so on are its maps, `rows` is all their cells, and `protos` are prototypes. The batch is 1."""
    levels = "".join(
        f"p{s} = AveragePool<kernel_shape=[{s},{s}], strides=[{s},{s}]>(x) c{s} = Conv(p{s}, w, bias) "
        f"r{s} = Reshape(c{s}, flat) "
        for s in strides
    )
    text = f"""(float[1,3,{"h,w" if dynamic else f"{HEIGHT},{WIDTH}"}] x)
    => ({", ".join(f"float[] {name}" for name in outputs)}) {{ {levels}
        all = Concat<axis=2>({", ".join(f"r{s}" for s in strides)}) rows = Transpose<perm=[0,2,1]>(all)
        fine = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x) protos = Conv(fine, v) {ending}
    }}"""
    grid = cells(strides=strides)
    known = {"w": (len(bias), 3, 1, 1), "v": (WEIGHTS, 3, 1, 1), "flat": [1, len(bias), -1]}
    known |= {"bias": np.float32(bias), "cell": grid[:, :2], "stride": grid[:, 2:]}
    saved = onnx.load(write_graph(path, text, **known, **constants))
    onnx.helper.set_model_props(saved, metadata or {})
    onnx.save(onnx.shape_inference.infer_shapes(saved) if metadata else saved, path)
    return path


def yolo(path, task, form="yolov8", values=3, metadata=None):
    """A decoded table. `form` is `yolov8`, `yolov5`, or `end_to_end` for the 20 best rows."""
    width = {"detect": 1, "segment": WEIGHTS, "pose": POINTS * values, "obb": 1}[task]
    scores = [-2] * CLASSES if form != "yolov5" else [0] + [0] * CLASSES
    ending = """offsets, sizes, logits, more = Split<axis=2>(rows, parts) scores = Sigmoid(logits)
        a = Add(offsets, cell) xy = Mul(a, stride) q = Sigmoid(sizes) e = Mul(q, largest)
        wh = Mul(e, stride) """
    ending += {
        "pose": "b = Add(more, origins) at = Mul(b, stride) g = Sigmoid(more) last = Where(seen, g, at) ",
        "obb": "g = Sigmoid(more) b = Sub(g, quarter) last = Mul(b, pi) ",
    }.get(task, "last = Identity(more) ")
    last = "" if task == "detect" else ", last"
    if form == "end_to_end":
        ending += f"""h = Div(wh, two) low = Sub(xy, h) high = Add(xy, h) best = ReduceMax<axes=[2]>(scores)
            i = ArgMax<axis=2>(scores) id = Cast<to=1>(i) top, order = TopK<axis=1>(best, k)
            u = Concat<axis=2>({"xy, wh" if task == "obb" else "low, high"}, best, id{last})
            index = Expand(order, wide) y = GatherElements<axis=1>(u, index)"""
    else:
        order = [0, 2, 1] if form == "yolov8" else [0, 1, 2]
        ending += f"t = Concat<axis=2>(xy, wh, scores{last}) y = Transpose<perm={order}>(t)"
    kinds = np.arange(width) % values
    numbers = {"quarter": 0.25, "pi": np.pi, "two": 2, "largest": [5, 3], "origins": cells()[:, kinds % 2]}
    return network(
        path,
        [0.5, 0.5, 0, 0, *scores, *[0] * width],
        ending,
        ["y", "protos"] if task == "segment" else ["y"],
        metadata=metadata,
        parts=[2, 2, len(scores), width],
        seen=kinds == 2,
        k=[20],
        wide=[1, 1, 6 + width * bool(last)],
        **{name: np.float32(value) for name, value in numbers.items()},
    )


def yolox(path, strides=STRIDES, dynamic=False):
    ending = "boxes, logits = Split<axis=2>(rows, parts) s = Sigmoid(logits) y = Concat<axis=2>(boxes, s)"
    bias = [0.5, 0.5, 0, 0, 0, *[0] * CLASSES]
    return network(path, bias, ending, ["y"], strides=strides, dynamic=dynamic, parts=[4, 1 + CLASSES])


def detr(path, bias, one_table=False):
    """Its queries are the 24 cells of one map, whose boxes may lie anywhere."""
    ending = "raw, logits = Split<axis=2>(rows, parts) boxes = Sigmoid(raw) "
    ending += "s = Sigmoid(logits) y = Concat<axis=2>(boxes, s)" * one_table
    outputs = ["y"] if one_table else ["logits", "boxes"]
    return network(path, [0, 0, -1, -1, *bias], ending, outputs, strides=(16,), parts=[4, len(bias)])
