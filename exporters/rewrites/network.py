"""The rewrites that suit a target and a precision, in their order."""

import onnx

from edgecal.exporters.graph.editing import simplify
from edgecal.exporters.rewrites.attention import rewrite_attention
from edgecal.exporters.rewrites.body import convolve_before_joining, split_convolutions, take_camera_frames
from edgecal.exporters.rewrites.winograd import winograd_convolutions
from edgecal.exporters.rewrites.winograd_tiles import tiled_convolutions
from edgecal.runtime.formats.identity import Identity
from edgecal.runtime.formats.targets import Precision, Profile

_WINOGRAD = {"columns": winograd_convolutions, "tiles": tiled_convolutions}


def rewrite_network(
    body: onnx.ModelProto, identity: Identity, profile: Profile, precision: Precision, winograd: bool = True
) -> onnx.ModelProto:
    """The source's network for uint8 frames of the identity's size, with the same outputs, still in FP32.

    The image must be the first input. Any others, such as live prompts, are kept.
    Without `winograd`, convolutions stay direct, and so round as the source's do.
    """
    for_cpu = not profile.fixed_shapes
    body = rewrite_attention(body, identity.input_size, for_cpu)
    if for_cpu:
        body = split_convolutions(body)
    # This slows OpenVINO down, and in INT8 each partial sum would be rounded.
    if profile.convolves_before_joining and precision != "int8":
        body = convolve_before_joining(body)
    # In FP16, weights divided by 255 would lose their digits.
    body = take_camera_frames(body, identity, for_cpu, fold=precision != "fp16")
    body = simplify(body)
    # At a lower precision the transforms would magnify the rounding.
    if winograd and profile.winograd and precision == "fp32":
        return _WINOGRAD[profile.winograd](body)
    return body
