"""`export --for`: a folder that another runtime takes as it is."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import onnx
from typing_extensions import Unpack

from edgecal.exporters.deploy import deepstream, triton
from edgecal.exporters.deploy.folder import LABELS_FILE, MARKED_TEXT, MODEL_FILE, labels, labels_kind
from edgecal.exporters.deploy.options import Consumer
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.keywords import check_keywords
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.common.reports import Block
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.inspection import describe_model
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.formats.targets import PROFILES
from edgecal.runtime.frames.images import Frame
from edgecal.sdk.commands.exporting import ExportKeywords, export

# Each folder's files, by their place in it.
_LAYOUTS = {
    "deepstream": {
        MODEL_FILE: deepstream.MODEL,
        deepstream.CONFIG_FILE: MARKED_TEXT,
        LABELS_FILE: labels_kind(deepstream.CONFIG_FILE),
        deepstream.SCRIPT_FILE: MARKED_TEXT,
    },
    "triton": {
        f"{triton.NAME}/1/{MODEL_FILE}": kinds.MODEL,
        f"{triton.NAME}/{triton.CONFIG_FILE}": MARKED_TEXT,
        f"{triton.NAME}/{LABELS_FILE}": labels_kind(triton.CONFIG_FILE),
    },
}


@dataclass(frozen=True, kw_only=True)
class HandOver:
    """A folder that `hand_over` wrote."""

    folder: Path
    consumer: Consumer
    files: tuple[Path, ...]
    spec: ModelSpec

    @property
    def data(self) -> dict[str, Any]:
        written = {"output": str(self.folder), "for": self.consumer, "files": list(map(str, self.files))}
        return {**written, **describe_model(self.spec)}


def hand_over(
    model: PathLike,
    output: PathLike,
    *,
    to: Consumer,
    calibrator: PathLike | Calibrator | None = None,
    images: PathLike | Sequence[Frame] | None = None,
    overwrite: bool = False,
    **options: Unpack[ExportKeywords],
) -> HandOver:
    """Write a frozen model with its configuration and labels, for DeepStream or Triton.

    Args:
        model: A source model, or an exported one that is not frozen.
        output: The folder. For Triton it is a model repository.
        to: "deepstream" or "triton".
        calibrator: To build in, in place of the model's own.
        images: For INT8's ranges.
        overwrite: Replace files that are not earlier outputs of the same kind.
        **options: As for `export`. `frozen` is implied, and for DeepStream the tensorrt target and a
            float input are too.

    Returns:
        The files that were written, and the model's description.

    Raises:
        EdgecalError: If an input or output is refused, or the options do not suit that runtime.
    """
    check_keywords("hand_over", options, ExportKeywords)
    if to not in get_args(Consumer):
        raise EdgecalError(f"Expected one of {', '.join(get_args(Consumer))} to hand over to; got {to!r}.")
    folder, outputs = Path(output), Outputs([model, calibrator, images], overwrite)
    if folder.suffix == ".onnx":
        raise EdgecalError(f"--for writes a folder, so name one with -o; got {folder}.")
    files = [outputs.claim(folder / name, kind) for name, kind in _LAYOUTS[to].items()]
    options["frozen"] = True
    if to == "deepstream":
        _refuse_for_deepstream(model, options)
        options["target"], options["input_format"] = "tensorrt", "float"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, MODEL_FILE)
        export(model, path, calibrator=calibrator, images=images, **options)
        frozen, spec = onnx.load(path), read_spec(path)
    if to == "deepstream":
        content = deepstream.for_nvinfer(frozen, spec).SerializeToString()
        engine = deepstream.engine_name(content)
        texts = [deepstream.config(spec, engine), labels(spec), deepstream.build_script(engine)]
    else:
        content, texts = frozen.SerializeToString(), [triton.config(frozen, spec), labels(spec)]
    _write_together(files, [content, *(text.encode() for text in texts)])
    return HandOver(folder=folder, consumer=to, files=tuple(file.path for file in files), spec=spec)


def render_hand_over(result: HandOver) -> Iterator[Block]:
    spec, folder = result.spec, result.folder
    names = ", ".join(str(path.relative_to(folder)) for path in result.files)
    scores = (
        f"calibrated by '{spec.calibrator.method}'" if spec.calibrator else "no calibrator, so raw scores"
    )
    yield f"Wrote {folder} ({names}): {spec.precision}, threshold {spec.threshold}; {scores}."
    if spec.calibrator and spec.calibrator.identity is None:
        yield "The calibrator came from a results file, so it is unverified: only class names were checked."
    if result.consumer == "triton":
        command = shlex.join(["tritonserver", "--model-repository", str(folder.absolute())])
        yield f"Clients send it letterboxed frames, under the name '{triton.NAME}'. Serve it with: {command}"
    else:
        yield (
            f"On the device, run 'sh {deepstream.SCRIPT_FILE}', put DeepStream-Yolo's built "
            f"nvdsinfer_custom_impl_Yolo folder beside it, and give nvinfer {deepstream.CONFIG_FILE}."
        )


def _refuse_for_deepstream(model: PathLike, options: ExportKeywords) -> None:
    profiles = [profile for name, profile in PROFILES.items() if name == options.get("target")]
    with suppress(EdgecalError):  # Any other file is `export`'s to judge.
        profiles.append(read_spec(model).profile)
    if unsuited := [profile.name for profile in profiles if not profile.builds_engine]:
        raise EdgecalError(
            f"DeepStream runs TensorRT, so it cannot take a model for the {unsuited[0]} target. "
            "Export the source model with --for deepstream and --calibrator, and without --target."
        )
    if options.get("input_format") not in (None, "float"):
        raise EdgecalError("DeepStream feeds a model floats. Leave --input-format out.")


def _write_together(files: Sequence[Output], contents: Sequence[bytes]) -> None:
    """All are written in full before any replaces an earlier file."""
    with ExitStack() as pending:
        for file, content in zip(files, contents, strict=True):
            pending.enter_context(file.scratch()).write_bytes(content)
