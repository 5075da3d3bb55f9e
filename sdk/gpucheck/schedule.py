"""The check's steps in order, within a time limit."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from edgecal.exporters.options import GraphOptions
from edgecal.exporters.pipeline import ModelFiles, build_graph, write_model
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.common.reports import with_progress
from edgecal.runtime.engine.building import build
from edgecal.runtime.engine.compiler import CACHE_SUFFIX
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.formats.targets import Precision
from edgecal.sdk.gpucheck import models
from edgecal.sdk.gpucheck.trials import Outcome, Subject

Status = Literal["passed", "failed", "not run", "not applicable"]
# What is deployed most comes first, in case time runs out.
_PRECISIONS: tuple[Precision, ...] = ("fp16", "fp32", "int8")
_NO_GPU = "there is no GPU here, or no cuda-bindings"
_OUT_OF_TIME = "out of time; raise --minutes"


@dataclass(frozen=True)
class Step:
    name: str
    precision: Precision
    status: Status
    summary: str
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass
class Schedule:
    source: PathLike
    options: GraphOptions
    frames: Sequence[np.ndarray]
    timed_frames: int
    folder: Path
    limit_seconds: float
    outputs: Outputs
    """The check's own, which must not be among the files that an export reads."""
    steps: list[Step] = field(default_factory=list)
    _start: float = field(default_factory=time.monotonic)
    _longest_build: float = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def run(self, has_gpu: bool) -> None:
        exported = None
        with suppress(EdgecalError):  # Any other file is a source, for the export to judge.
            exported = read_spec(self.source)
        precisions = [exported.precision] if exported else _PRECISIONS
        # A model that cannot be exported is the user's mistake, and no finding about the GPU.
        first = self._export(precisions[0], exported)
        working = {}
        for precision in with_progress(precisions, "Checking the GPU", len(precisions)):
            subject = first if precision == precisions[0] else self._subject(precision)
            if self._take("build", precision, partial(self._build, subject, precision), builds=True):
                working[precision] = subject
                self._try_engine(subject, precision, has_gpu)
        if has_gpu and precisions[0] in working:
            self._compare(first, precisions[0], has_source=exported is None)

    def _subject(self, precision: Precision) -> Subject:
        model, cache = self.folder / f"{precision}.onnx", self.folder / f"all{CACHE_SUFFIX}"
        return Subject(model, model.with_suffix(".engine"), self.frames, self.timed_frames, cache)

    def _export(self, precision: Precision, exported: ModelSpec | None = None) -> Subject:
        if exported and not exported.profile.builds_engine:
            raise EdgecalError(
                f"{self.source} was exported for the {exported.target} target. "
                "Name its source model, or an export with --target tensorrt."
            )
        subject, scratch = self._subject(precision), Outputs()
        options = replace(self.options, target="tensorrt", precision=precision)
        graph = build_graph(self.source, options, self.frames, outputs=self.outputs)
        files = ModelFiles.claim(scratch, subject.model).with_reference(scratch, graph.spec)
        # No new words are encoded, so the text encoder is not needed.
        write_model(graph, replace(files, encoder=None), images=self.frames)
        return subject

    def _build(self, subject: Subject, precision: Precision) -> Outcome:
        if not subject.model.exists():
            self._export(precision)
        built = build(subject.model, subject.engine, timing_cache=subject.timing_cache)
        figures = {name: value for name, value in built.data.items() if name != "engine"}
        summary = built.verification.summary if built.verification else "built, but not run"
        return Outcome(built.verdict != "failed", summary, figures)

    def _try_engine(self, subject: Subject, precision: Precision, has_gpu: bool) -> None:
        if not has_gpu:
            self.steps.append(Step("everything else", precision, "not run", _NO_GPU))
            return
        self._take("speed", precision, subject.speed)
        self._take("swap tables", precision, subject.swap_tables)
        if read_spec(subject.model).prompts:
            self._take("swap prompts", precision, subject.swap_prompts)
        else:
            self.steps.append(Step("swap prompts", precision, "not applicable", "needs --max-prompts"))
        self._take("crowd", precision, subject.crowd)

    def _compare(self, subject: Subject, precision: Precision, has_source: bool) -> None:
        def host_nms() -> Outcome:
            return subject.host_nms(
                models.with_plain_head(self.source, self.options, read_spec(subject.model))
            )

        self._take(
            "tail's share", precision, lambda: subject.tail_share(models.without_tail(subject.model)), True
        )
        if has_source:
            self._take("host-side NMS", precision, host_nms, builds=True)
        else:
            self.steps.append(Step("host-side NMS", precision, "not applicable", "needs the source model"))

    def _take(
        self, name: str, precision: Precision, trial: Callable[[], Outcome], builds: bool = False
    ) -> bool:
        """Whether the step passed. A build cannot be stopped, so it is judged by the longest so far."""
        start = self.elapsed
        if self.steps and start + (self._longest_build if builds else 0) > self.limit_seconds:
            self.steps.append(Step(name, precision, "not run", _OUT_OF_TIME))
            return False
        try:
            outcome = trial()
        except EdgecalError as error:
            outcome = Outcome(False, str(error), {})
        except Exception as error:  # Surprises from NVIDIA's libraries are what this check is for.
            outcome = Outcome(False, repr(error), {})
        except KeyboardInterrupt:
            self.steps.append(Step(name, precision, "not run", "interrupted"))
            raise
        seconds = self.elapsed - start
        if builds:
            self._longest_build = max(self._longest_build, seconds)
        status: Status = "passed" if outcome.passed else "failed"
        self.steps.append(Step(name, precision, status, outcome.summary, seconds, outcome.figures))
        return outcome.passed
