"""Building a TensorRT engine on the device, and checking it before it takes its name."""

import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.backends.ort import read_spec
from edgecal.runtime.common.files import PathLike, check_output, read_bytes, write_bytes
from edgecal.runtime.common.reports import Report
from edgecal.runtime.engine import nvidia
from edgecal.runtime.engine.description import info_path, write_engine
from edgecal.runtime.engine.verification import FAILED, UNVERIFIED, compare, reference_for
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.spec import ModelSpec

DEFAULT_WORKSPACE_MIB = 1024


def build(
    model: PathLike,
    output: PathLike,
    *,
    workspace_mib: int = DEFAULT_WORKSPACE_MIB,
    timing_cache: PathLike | None = None,
    images: PathLike | None = None,
) -> Report:
    """`data["verdict"]` is "passed", "failed", or "unverified" where there is no GPU to check on."""
    output, spec = Path(output), read_spec(model)
    if not spec.profile.builds_engine:
        raise EdgecalError(
            f"{model} was exported for the {spec.target} target, whose NMS TensorRT cannot capture. "
            "Export the source model again with --target tensorrt."
        )
    if output.suffix not in ENGINE_SUFFIXES:
        raise EdgecalError(f"An engine's name must end in {' or '.join(ENGINE_SUFFIXES)}; got {output}.")
    cache = Path(timing_cache or output.with_suffix(".timing-cache"))
    check_output(output, model)
    check_output(cache, model, output)
    library, gpu = nvidia.load_tensorrt(), nvidia.current_gpu()
    # A build can take half an hour, so whatever the check needs is looked for first.
    reference = reference_for(model, images) if gpu else None
    plan, inputs = _serialise(library, read_bytes(model, "model"), spec, workspace_mib, cache)

    report = Report(
        {"verdict": UNVERIFIED},
        [
            "Unverified: there is no GPU here, or no cuda-bindings. "
            f"On the device, run: edgecal verify {model} {output}"
        ],
    )
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".building") as folder:
        trial = Path(folder, output.name)
        write_engine(trial, plan, nvidia.describe(library), gpu, spec)
        if reference is not None:
            report = compare(reference, model, trial)
        if report.data["verdict"] == FAILED:
            # A working engine is never replaced by one that failed.
            output = output.with_suffix(f".failed{output.suffix}")
        trial.replace(output)
        info_path(trial).replace(info_path(output))
    data = {"engine": str(output), "tensorrt": nvidia.describe(library), "gpu": gpu, "inputs": inputs}
    written = (
        f"Wrote {output} and {info_path(output).name} with {nvidia.describe(library)}, at {spec.precision}."
    )
    return Report(data | report.data, [written, *report.blocks])


def _serialise(
    library: ModuleType, model: bytes, spec: ModelSpec, workspace_mib: int, cache: Path
) -> tuple[bytes, list[str]]:
    """The engine, and the inputs of the network as TensorRT parsed it."""
    logger = nvidia.logger_of(library)
    logger.take_errors()
    try:
        builder = library.Builder(logger)
    except (TypeError, RuntimeError) as error:  # The bindings' way of saying that it could not be made.
        raise EdgecalError(
            f"TensorRT cannot start here, and needs a GPU to build: {logger.take_errors()}."
        ) from error
    network = builder.create_network(1 << int(library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = library.OnnxParser(network, logger)
    if not parser.parse(model):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EdgecalError(f"{nvidia.describe(library)} cannot read the model: {reasons}")
    config = builder.create_builder_config()
    config.set_memory_pool_limit(library.MemoryPoolType.WORKSPACE, workspace_mib << 20)
    # TF32 would round the tail's products to ten bits.
    config.clear_flag(library.BuilderFlag.TF32)
    timings = _attach_timings(config, cache)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        advice = "If memory ran out, lower --workspace; if no tactic fitted, raise it."
        if spec.precision == "int8" and (10, 3) <= nvidia.version_of(library) < (10, 7):
            advice = (
                "INT8 with a TopK tail is reported to fail before TensorRT 10.7: "
                "upgrade, or use --precision fp16."
            )
        raise EdgecalError(
            f"{nvidia.describe(library)} could not build the engine: {logger.take_errors()}. {advice}"
        )
    if timings is not None:
        write_bytes(cache, bytes(timings.serialize()))
    return bytes(plan), [network.get_input(index).name for index in range(network.num_inputs)]


def _attach_timings(config: Any, cache: Path) -> Any:
    """A cache from another device or version is refused by TensorRT, and begun again."""
    for stored in (read_bytes(cache, "timing cache") if cache.is_file() else b"", b""):
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None
