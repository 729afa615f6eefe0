"""One ONNX file, from images to features or classes. Each model family builds its own graph."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path

from cssl_jax.errors import UserError, printable
from cssl_jax.export import state_dict
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.labelling import Probe
from cssl_jax.models import Model, state_dicts
from cssl_jax.models.layers import OnnxGraph
from cssl_jax.runs.run import Run, Selection

SUFFIXES = (".onnx",)
_MAX_BYTES = 2 * 10**9  # Protobuf's limit is 2^31.
_OPSET, _IR_VERSION = 17, 8  # The oldest with LayerNormalization, so that old runtimes read it.


def check(encoder: Encoder) -> None:
    if not importlib.util.find_spec("onnx"):
        raise UserError("ONNX needs an extra: pip install 'cssl-jax[onnx]'")
    if sum(x.nbytes for x in encoder.tensors().values()) > _MAX_BYTES:
        raise UserError("An ONNX file holds only 2 GB. Give --out=FILE.safetensors.")


def files(
    run: Run, chosen: Selection, target: Path, probe: Probe | None = None
) -> tuple[dict[Path, bytes], str]:
    check(encoder := chosen.encoder)
    steps = encoder.record()["preprocessing"]
    resize, crop, mean, std = (steps[key] for key in ("resize", "crop", "mean", "std"))
    metadata, more = state_dict.metadata(run, encoder), ""
    if probe:
        metadata["classes"] = json.dumps(probe.classes.tolist())
        metadata["threshold"] = json.dumps(probe.threshold)
        more = (
            f", `probabilities`, [n, {len(probe.classes)}], and `similarity`, [n]. The metadata "
            "have the `classes`, and the `threshold` of similarity that a label needs"
        )
    graph = to_onnx(encoder.model, crop, metadata, encoder.linear_map, probe)
    size = (
        f"shorter side to {resize}"
        if isinstance(resize, int)
        else f"width and height to {resize[0]}"
    )
    return {target: graph}, (
        f"Wrote {printable(target)}, which turns `images`, float32 [n, 3, {crop}, {crop}], into "
        f"`features`, [n, {encoder.feature_dim}]{more}.\n"
        f"Turn an image upright, convert it to sRGB, and lay it on white. Resize its {size} "
        f"({steps.get('interpolation', 'bicubic')}), take the central {crop} × {crop}, divide by "
        f"255, subtract {mean}, and divide by {std}. docs/encoder.md has the code."
    )


def to_onnx(
    model: Model,
    size: int,
    metadata: Mapping[str, str],
    linear_map: tuple | None = None,
    probe: Probe | None = None,
) -> bytes:
    """From `images`, float32 [n, 3, size, size] and normalised, to `features`, and any `probe`'s.

    A `linear_map` is (kernel, bias), and follows the backbone. The graph is built layer by layer,
    since jax2onnx either needs an older Orbax than ours or fails on our JAX.
    """
    from onnx import TensorProto, helper, numpy_helper  # It is an extra.

    g, backbone = OnnxGraph(state_dicts.to_torch(model)), model.modules["encoder"]
    width = model.feature_dim
    is_joined = linear_map is not None and len(linear_map[0]) > width
    parts = backbone.onnx(g, "images", [*backbone.joined_blocks] if is_joined else [-1])
    x = g("Concat", *parts, axis=1)
    if linear_map is not None:
        kernel, bias = linear_map
        x, width = g("Add", g("MatMul", x, kernel), bias), len(bias)
    values: dict[str, tuple] = {"features": (x, ["n", width])}
    if probe:
        z = g("Div", x, g("Max", g("ReduceL2", x, axes=[1]), 1e-12))
        probabilities = g("Softmax", g("Add", g("MatMul", z, probe.kernel), probe.bias))
        similarity = g("ReduceMax", g("MatMul", z, probe.examples.T), axes=[1], keepdims=0)
        values["probabilities"] = probabilities, ["n", len(probe.classes)]
        values["similarity"] = similarity, ["n"]
    nodes, outputs = [helper.make_node(**node) for node in g.nodes], []
    for name, (value, shape) in values.items():
        nodes.append(helper.make_node("Identity", [value], [name]))
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    constants = [numpy_helper.from_array(array, name) for name, array in g.constants.items()]
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["n", 3, size, size])
    made = helper.make_model(
        helper.make_graph(nodes, "encoder", [images], outputs, constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="cssl-jax",
    )
    helper.set_model_props(made, dict(metadata))
    return made.SerializeToString()
