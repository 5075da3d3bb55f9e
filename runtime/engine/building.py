"""Building a TensorRT engine on the device, and checking it before it takes its name."""

import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.backends.tensorrt import TensorRTBackend
from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike, read_bytes
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.compiler import CACHE_SUFFIX, Compiler
from edgecal.runtime.engine.description import EngineFiles, EngineInfo, info_path
from edgecal.runtime.engine.reference import reference_for, reference_path
from edgecal.runtime.engine.verification import Verdict, Verification, compare, render_verification
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats import text_encoder
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.targets import Precision


@dataclass(frozen=True, kw_only=True)
class Build:
    """An engine that `build` wrote, and how its check went."""

    model: Path
    engine: Path
    """NAME.failed.engine, if it failed the check."""
    precision: Precision
    tensorrt: str
    gpu: str | None
    inputs: tuple[str, ...]
    verification: Verification | None
    """None where there is no GPU to check on."""

    @property
    def verdict(self) -> Verdict:
        return self.verification.verdict if self.verification else "unverified"

    @property
    def data(self) -> dict[str, Any]:
        built = {"engine": str(self.engine), "tensorrt": self.tensorrt, "gpu": self.gpu}
        checked = self.verification.data if self.verification else {"verdict": self.verdict}
        return {**built, "inputs": list(self.inputs), **checked}


def build(
    model: PathLike,
    output: PathLike,
    *,
    workspace_mib: int = defaults.WORKSPACE_MIB,
    timing_cache: PathLike | None = None,
    images: PathLike | None = None,
    overwrite: bool = False,
) -> Build:
    """Build a TensorRT engine for this machine's GPU, and verify it.

    Args:
        model: An ONNX file that was exported for the tensorrt target.
        output: The engine. Its description is written beside it, and so is any text encoder.
        workspace_mib: The most scratch memory that one layer may use.
        timing_cache: Where TensorRT keeps its timings for the next build; by default beside the engine.
        images: Frames to check on, in place of the model's reference file. They need ONNX Runtime.
        overwrite: Replace files that are not earlier outputs of the same kind.

    Returns:
        The engine's path and its `verdict`. One that failed never replaces an earlier engine.

    Raises:
        EdgecalError: If an input or output is refused, or TensorRT cannot build or run the engine.
    """
    output, spec = Path(output), read_spec(model)
    if not spec.profile.builds_engine:
        raise EdgecalError(
            f"{model} was exported for the {spec.target} target, which cannot become an engine. "
            "Export the source model again with --target tensorrt."
        )
    if output.suffix not in ENGINE_SUFFIXES:
        raise EdgecalError(f"An engine's name must end in {' or '.join(ENGINE_SUFFIXES)}; got {output}.")
    if workspace_mib < 1:
        raise EdgecalError(f"The workspace must be at least 1 MiB; got {workspace_mib}.")
    # A build can take half an hour, so all that could stop it afterwards is settled first.
    outputs = Outputs([model, reference_path(model), images], overwrite)
    good = EngineFiles.claim(outputs, output)
    failed = EngineFiles.claim(outputs, output.with_suffix(f".failed{output.suffix}"))
    library, gpu = nvidia.load_tensorrt(), nvidia.current_gpu()
    compiler = Compiler(library, workspace_mib)
    cache = outputs.claim(timing_cache or output.with_suffix(CACHE_SUFFIX), compiler.timing_caches)
    encoder = _claim_encoder(outputs, model, output) if spec.prompts else None
    reference = reference_for(model, images) if gpu else None

    plan, inputs = compiler.compile(read_bytes(model, "model"), spec.precision, cache)
    info, verification = EngineInfo.of(plan, nvidia.describe(library), gpu, spec), None
    if reference is not None:
        try:
            verification = compare(reference, model, TensorRTBackend(output, (plan, info)))
        except EdgecalError as error:
            failed.write(plan, info)
            raise EdgecalError(
                f"The engine was built but could not be checked, so it is kept as {failed.engine}. {error}"
            ) from error
    files = failed if verification and verification.verdict == "failed" else good
    files.write(plan, info)
    if encoder and files is good:
        with encoder.scratch() as copy:
            shutil.copyfile(text_encoder.encoder_path(model), copy)
    return Build(
        model=Path(model),
        engine=files.engine.path,
        precision=spec.precision,
        tensorrt=info.tensorrt,
        gpu=info.gpu,
        inputs=tuple(inputs),
        verification=verification,
    )


def _claim_encoder(outputs: Outputs, model: PathLike, engine: Path) -> Output | None:
    """An engine looks for its text encoder under its own name, so that may need a copy."""
    source, wanted = text_encoder.encoder_path(model), text_encoder.encoder_path(engine)
    if not source.is_file() or (wanted.exists() and wanted.samefile(source)):
        return None
    return outputs.claim(wanted, text_encoder.KIND)


def render_build(built: Build) -> Iterator[Block]:
    description = info_path(built.engine).name
    yield f"Wrote {built.engine} and {description} with {built.tensorrt}, at {built.precision}."
    if built.verification:
        yield from render_verification(built.verification)
    else:
        command = shlex.join(["edgecal", "verify", str(built.model), str(built.engine)])
        yield f"Unverified: there is no GPU here, or no cuda-bindings. On the device, run: {command}"
