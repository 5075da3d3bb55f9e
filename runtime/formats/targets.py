"""What an export is made for. All that differs between targets is stated here, one profile each."""

from dataclasses import dataclass
from typing import Literal

Target = Literal["cpu", "tensorrt", "openvino"]
Precision = Literal["fp32", "fp16", "int8"]


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: Target
    backend: str
    """What runs the ONNX file, unless the user names another backend."""
    builds_engine: bool = False
    """The ONNX file is a step towards an engine, and gets a reference file to verify that by."""
    fixed_shapes: bool = False
    """No shape may depend on the data, so NMS goes by rounds and every anchor gets its logits."""
    separate_tail: bool = False
    """The backend runs only the network, and hands its maps to ONNX Runtime for the tail."""
    convolves_before_joining: bool = False
    """Whether it pays to convolve joined maps piece by piece."""
    winograd: Literal["columns", "tiles"] | None = None
    """The form of Winograd's method that pays for large 3x3 convolutions in FP32."""
    quantises_every_tensor: bool = False
    """INT8 fuses only if results and biases are quantised too, and not just a convolution's input."""
    moves_int8: bool = False
    """Joining, pooling and upsampling pass INT8 on by themselves, and a Q/DQ pair after them only costs."""
    symmetric_int8: bool = False
    """INT8 must be symmetric, with float weights that the runtime quantises itself."""


PROFILES: dict[Target, Profile] = {
    profile.name: profile
    for profile in (
        Profile(
            name="cpu",
            backend="ort-cpu",
            convolves_before_joining=True,
            winograd="columns",
            quantises_every_tensor=True,
        ),
        Profile(
            name="tensorrt", backend="ort-cpu", builds_engine=True, fixed_shapes=True, symmetric_int8=True
        ),
        Profile(name="openvino", backend="openvino", separate_tail=True, winograd="tiles", moves_int8=True),
    )
}
DEFAULT_TARGET: Target = "cpu"
DEFAULT_PRECISION: Precision = "fp32"
# How far INT8 may move scores and boxes. On the stand-in, the mAP lost at this error is within the noise.
INT8_TOLERANCE = 0.012
