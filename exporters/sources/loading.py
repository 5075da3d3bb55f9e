"""Opening a user's model file as ONNX."""

import contextlib
import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from edgecal.exporters.graph.builder import OPSET
from edgecal.exporters.options import GraphOptions
from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.errors import EdgecalError, needs_extra

# Protocol buffers stop here; YOLO-World X is a fifth of it.
MAX_MODEL_BYTES = 2**31 - 1


def load_model(path: PathLike, outputs: Outputs | None = None) -> onnx.ModelProto:
    """Any files of weights beside it become inputs of `outputs`."""
    if Path(path).suffix in ENGINE_SUFFIXES:
        raise EdgecalError(
            f"{path} is an engine, which cannot be exported. Give the ONNX file it was built from."
        )
    if Path(path).is_file() and Path(path).stat().st_size > MAX_MODEL_BYTES:
        raise EdgecalError(f"The model {path} is larger than ONNX's limit of 2 GB.")
    try:
        model = onnx.load_model_from_string(read_bytes(path, "model"))
        if not (model.graph.output and model.opset_import):
            raise DecodeError("it has no whole graph")
    except DecodeError as error:
        raise EdgecalError(
            f"The model {path} is cut short or is not an ONNX file ({error}). Copy or export it again."
        ) from error
    if not model.graph.input:
        raise EdgecalError(
            f"The model {path} has no input. YOLO-World's official exporter writes such a file when its "
            "trial run detects nothing. Give edgecal the .pth file itself, or export with --without-nms."
        )
    folder = Path(path).resolve().parent
    if outputs is not None:
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        outputs.protect({folder / entry.value for entry in entries if entry.key == "location"})
    try:
        # The library refuses absolute paths, '..' and links.
        external_data_helper.load_external_data_for_model(model, str(folder))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise EdgecalError(
            f"The model {path} keeps weights in another file, which must lie in the model's folder: {error}"
        ) from error
    return model


def weights_hash(model: onnx.ModelProto) -> str:
    """Depends on the float weights alone, so that renaming nodes or editing metadata keeps calibrators."""
    inline = [
        a.t for node in model.graph.node if node.op_type == "Constant" for a in node.attribute if a.t.dims
    ]
    tensors = (numpy_helper.to_array(tensor) for tensor in (*model.graph.initializer, *inline))
    digests = {hashlib.sha256(array.tobytes()).digest() for array in tensors if array.dtype.kind == "f"}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def export_with_ultralytics(
    path: PathLike, names: tuple[str, ...] | None, options: GraphOptions
) -> onnx.ModelProto:
    """A .pt file through Ultralytics' own exporter, prompted with `names` if it is a YOLOE."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        with needs_extra("ultralytics", f"Reading {path}"):
            from ultralytics import YOLO
        try:
            # Ultralytics writes beside the checkpoint, where it could replace a file of the user's.
            checkpoint = YOLO(shutil.copy(path, folder))
            if names and hasattr(type(checkpoint), "set_classes"):
                checkpoint.set_classes(list(names))
            size = {"imgsz": list(options.input_size)} if options.input_size else {}
            exported = checkpoint.export(format="onnx", opset=OPSET, simplify=False, device="cpu", **size)
        except Exception as error:  # Ultralytics and PyTorch raise every kind.
            raise EdgecalError(f"Ultralytics could not export {path}: {error}") from error
        return load_model(exported)
