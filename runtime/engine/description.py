"""An engine's description. It lies beside the engine, since a header would stop trtexec from loading it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike, decode_versioned, read_bytes, read_text
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.engine.nvidia import Gpu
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
    multiprocessors: int | None = None
    """None also in the descriptions that release 0.1 wrote."""
    sha256: str
    model: ModelSpec

    @classmethod
    def of(cls, plan: bytes, tensorrt: str, gpu: Gpu | None, model: ModelSpec) -> "EngineInfo":
        return cls(
            tensorrt=tensorrt,
            gpu=gpu.name if gpu else None,
            multiprocessors=gpu.multiprocessors if gpu else None,
            sha256=hashlib.sha256(plan).hexdigest(),
            model=model,
        )

    def mismatch(self, tensorrt: str, gpu: Gpu) -> str | None:
        """Why the engine does not belong on this machine, as it reads after "was built for"."""
        if self.tensorrt != tensorrt:
            return f"{self.tensorrt}, but this is {tensorrt}"
        if self.gpu not in (None, gpu.name):
            return f"{self.gpu}, but this is {gpu.name}"
        # TensorRT itself only warns, though such an engine is slow at best and may hang.
        if self.multiprocessors not in (None, gpu.multiprocessors):
            return (
                f"{self.gpu} with {self.multiprocessors} multiprocessors, but this one has "
                f"{gpu.multiprocessors}: it is another size of board, or in another power mode"
            )
        return None


def info_path(engine: PathLike) -> Path:
    return Path(f"{engine}.json")


# A plan has no room for a mark, so ours are those with a description.
ENGINE = kinds.Kind("engine", lambda path: kinds.ENGINE_DESCRIPTION.recognises(info_path(path)))


@dataclass(frozen=True)
class EngineFiles:
    """Where an engine goes."""

    engine: Output
    description: Output

    @classmethod
    def claim(cls, outputs: Outputs, path: PathLike) -> "EngineFiles":
        return cls(outputs.claim(path, ENGINE), outputs.claim(info_path(path), kinds.ENGINE_DESCRIPTION))

    def write(self, plan: bytes, info: EngineInfo) -> None:
        """Both are written in full before either replaces an earlier file."""
        with self.description.scratch() as description, self.engine.scratch() as engine:
            description.write_bytes(msgspec.json.encode(info))
            engine.write_bytes(plan)


def read_engine(path: PathLike) -> tuple[bytes, EngineInfo]:
    plan = read_bytes(path, "engine")
    if not info_path(path).is_file():
        raise EdgecalError(
            f"The engine {path} needs its description, {info_path(path).name}, beside it. "
            f"Copy that too. Or: {REBUILD} --overwrite"
        )
    text = read_text(info_path(path), "engine description")
    info = decode_versioned(text, EngineInfo, "engine", VERSION, f"The engine description {info_path(path)}")
    if hashlib.sha256(plan).hexdigest() != info.sha256:
        raise EdgecalError(
            f"The engine {path} is cut short, or is not the one that its description is for. {REBUILD}"
        )
    return plan, info
