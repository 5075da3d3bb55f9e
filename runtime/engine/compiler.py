"""TensorRT's builder: an ONNX file in, a plan out."""

from pathlib import Path
from types import ModuleType
from typing import Any

from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.common.files import read_bytes
from edgecal.runtime.common.kinds import Kind, first_bytes
from edgecal.runtime.common.outputs import Output, is_stream
from edgecal.runtime.engine import nvidia
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.targets import Precision

CACHE_SUFFIX = ".timing-cache"
_MAGIC_BYTES = 4


class Compiler:
    def __init__(self, library: ModuleType, workspace_mib: int) -> None:
        self._library, self._logger = library, nvidia.logger_of(library)
        self._logger.take_errors()
        try:
            self._builder = library.Builder(self._logger)
        except (TypeError, RuntimeError) as error:  # The bindings' way of saying that it could not be made.
            raise EdgecalError(
                f"TensorRT cannot start here, and needs a GPU to build: {self._logger.take_errors()}. "
                "'edgecal doctor' checks the installation."
            ) from error
        self._config = self._builder.create_builder_config()
        self._config.set_memory_pool_limit(library.MemoryPoolType.WORKSPACE, workspace_mib << 20)
        # TF32 would round the tail's products to ten bits.
        self._config.clear_flag(library.BuilderFlag.TF32)
        self.timing_caches = Kind("timing cache", self._is_timing_cache)

    def compile(self, model: bytes, precision: Precision, cache: Output | None) -> tuple[bytes, list[str]]:
        """The plan, and the inputs of the network as TensorRT parsed it."""
        library = self._library
        network = self._builder.create_network(1 << int(library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = library.OnnxParser(network, self._logger)
        if not parser.parse(model):
            reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise EdgecalError(f"{nvidia.describe(library)} cannot read the model: {reasons}")
        timings = self._attach_timings(cache.path) if cache else None
        self._logger.take_errors()
        plan = self._builder.build_serialized_network(network, self._config)
        if plan is None:
            advice = "If memory ran out, lower --workspace; if no tactic fitted, raise it."
            if precision == "int8" and (10, 3) <= nvidia.version_of(library) < (10, 7):
                advice = (
                    "INT8 with a TopK tail is reported to fail before TensorRT 10.7: "
                    "upgrade, or use --precision fp16."
                )
            reason = self._logger.take_errors()
            raise EdgecalError(f"{nvidia.describe(library)} could not build the engine: {reason}. {advice}")
        if cache and timings is not None:
            cache.write(bytes(timings.serialize()))
        return bytes(plan), [network.get_input(index).name for index in range(network.num_inputs)]

    def _attach_timings(self, cache: Path) -> Any:
        """A cache from another device or version is refused by TensorRT, and begun again."""
        earlier = read_bytes(cache, "timing cache") if cache.is_file() and not is_stream(cache) else b""
        for stored in (earlier, b""):
            timings = self._config.create_timing_cache(stored)
            if timings is not None and self._config.set_timing_cache(timings, False):
                return timings
        return None

    def _is_timing_cache(self, path: Path) -> bool:
        """The format is not published. It is binary, and begins as this TensorRT's empty cache does."""
        start = first_bytes(path)
        if path.suffix == CACHE_SUFFIX:
            return b"\0" in start
        empty = self._config.create_timing_cache(b"")
        magic = None if empty is None else bytes(empty.serialize())[:_MAGIC_BYTES]
        # Plans begin in the same way.
        return start[:_MAGIC_BYTES] == magic and path.suffix not in ENGINE_SUFFIXES
