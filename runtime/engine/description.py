"""An engine's description. It lies beside the engine, since a header would stop trtexec from loading it."""

import hashlib
from pathlib import Path

import msgspec

from edgecal.runtime.common.files import PathLike, decode_versioned, read_bytes, read_text, write_bytes
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import ModelSpec

VERSION = 1
REBUILD = "Rebuild it on this device: edgecal build MODEL.onnx -o MODEL.engine"


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: str = "edgecal.engine"
    version: int = VERSION
    tensorrt: str
    gpu: str | None
    """None if it was built without one, as TensorRT-RTX can."""
    sha256: str
    model: ModelSpec


def info_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")


def write_engine(path: PathLike, plan: bytes, tensorrt: str, gpu: str | None, model: ModelSpec) -> None:
    info = EngineInfo(tensorrt=tensorrt, gpu=gpu, sha256=hashlib.sha256(plan).hexdigest(), model=model)
    write_bytes(path, plan)
    write_bytes(info_path(path), msgspec.json.encode(info))


def read_engine(path: PathLike) -> tuple[bytes, EngineInfo]:
    plan = read_bytes(path, "engine")
    if not info_path(path).is_file():
        raise EdgecalError(
            f"The engine {path} needs its description, {info_path(path).name}, beside it. {REBUILD}"
        )
    text = read_text(info_path(path), "engine description")
    info = decode_versioned(text, EngineInfo, "engine", VERSION, f"The engine description {info_path(path)}")
    if hashlib.sha256(plan).hexdigest() != info.sha256:
        raise EdgecalError(
            f"The engine {path} is cut short, or is not the one that its description is for. {REBUILD}"
        )
    return plan, info
