"""One sitting: frames are scanned, questions drawn, and each answer saved as it arrives."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import msgspec
import numpy as np

from edgecal.runtime.common.files import read_bytes
from edgecal.runtime.common.outputs import Output
from edgecal.runtime.formats.identity import name_key
from edgecal.runtime.formats.run import Answers, Run
from edgecal.sdk.reviewing.answers import Answer, AnswersFile, Corners, Scope, StoredFrame, detector_digest
from edgecal.sdk.reviewing.footage import Scan, Still
from edgecal.sdk.reviewing.model.evidence import locate
from edgecal.sdk.reviewing.model.starts import Prior, starts_for
from edgecal.sdk.reviewing.questions import Candidates, Certainty, Chooser, is_time_to_refit, rivals_of
from edgecal.sdk.runs.joining import join_runs

# While frames arrive, the candidates are gathered anew at this many, and each time that they grow so much.
_FIRST_FRAMES, _GROWTH = 4, 1.3
# With fewer confident boxes, a question would be wasted on junk while better frames are coming. The wait
# ends when the frames lead the answers by this many, since a weak prompt may have no confident box at all.
_LEAST_SUPPLY, _LEAD_IN_FRAMES = 8, 24


@dataclass(frozen=True)
class Pending:
    """A question that has been drawn. Its `answer` is complete but for `correct`."""

    number: int
    """Never used twice, so that a late or repeated reply cannot land on another question."""
    answer: Answer


class Session:
    """One thread may `scan` while others ask and answer."""

    def __init__(
        self,
        scan: Scan,
        stored: AnswersFile,
        output: Output,
        eligible: np.ndarray,
        wanted: int,
        seed: int,
    ) -> None:
        """`eligible` marks the classes to ask about, until `wanted` such questions are answered."""
        self.stored, self.wanted = stored, wanted
        self.scanning, self.stopped_early = True, False
        self._scan, self._output, self._eligible, detector = scan, output, eligible, scan.detector
        names = tuple(name for name, asked in zip(detector.class_names, eligible, strict=True) if asked)
        scope = Scope(detector_digest(detector.spec.identity), names)
        if scope not in stored.scopes:
            stored.scopes.append(scope)
        self._scope = stored.scopes.index(scope)
        self._alike = {number for number, other in enumerate(stored.scopes) if other.classes == names}
        self._random = np.random.default_rng([seed, len(stored.answers)])
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._numbers, self._pending = count(1), list[Pending]()
        self._run: Run | None = None
        self._chooser: Chooser | None = None
        self._followed = 0
        self.certainty: Certainty | None = None

    @property
    def answered(self) -> int:
        return sum(answer.scope in self._alike for answer in self.stored.answers)

    @property
    def can_undo(self) -> bool:
        return bool(self.stored.answers) and self.stored.answers[-1].scope in self._alike

    def picture(self, frame: int) -> Path:
        return self._output.path.parent / self.stored.frames[frame].file

    def scan(self, frames: int, eagerly: bool) -> Iterator[None]:
        """Run the model on the file's frames, then on new ones up to `frames`, yielding after each.

        With `eagerly`, questions can be drawn from the frames so far.
        """
        seen: list[Run] = []
        due = _FIRST_FRAMES
        try:
            for observed in self._observed(frames):
                seen.append(observed)
                if eagerly and len(seen) >= due:
                    self._gather(seen)
                    due = round(len(seen) * _GROWTH)
                yield
            if not self._stopping.is_set():
                self._gather(seen)
        finally:
            self.scanning = False

    def stop(self) -> None:
        self.stopped_early = self.scanning
        self._stopping.set()

    def upcoming(self, most: int) -> list[Pending]:
        """The next questions, drawing more where that is possible by now."""
        with self._lock:
            most = min(most, max(self.wanted - self.answered, 0))
            while len(self._pending) < most and (drawn := self._draw()):
                self._pending.append(Pending(next(self._numbers), drawn))
            return self._pending[:most]

    def pending(self, number: int) -> Answer | None:
        with self._lock:
            return next((item.answer for item in self._pending if item.number == number), None)

    def answer(self, number: int, correct: bool | None) -> bool:
        """Save the answer to the first pending question. False if that is not question `number`."""
        with self._lock:
            if not self._pending or self._pending[0].number != number:
                return False
            self._replace_answers(
                [*self.stored.answers, msgspec.structs.replace(self._pending[0].answer, correct=correct)]
            )
            del self._pending[0]
            if is_time_to_refit(len(self.stored.answers), self._followed):
                self.refit()
            return True

    def undo(self) -> None:
        """Take the last answer back, and ask its question again."""
        with self._lock:
            if self.can_undo:
                last = self.stored.answers[-1]
                self._replace_answers(self.stored.answers[:-1])
                self._pending.insert(0, Pending(next(self._numbers), last))
                self.refit()

    def refit(self) -> None:
        with self._lock:
            if self._run is not None and self._chooser is not None:
                answers = self._among_frames(self.stored.answers, self._run)
                rows = locate(answers, self._run)
                self._chooser.follow(rows[rows >= 0], answers.answer[rows >= 0])
                self._followed, self.certainty = len(self.stored.answers), self._chooser.certainty()

    def save(self) -> None:
        with self._lock:
            self._replace_answers(self.stored.answers)

    def _replace_answers(self, answers: list[Answer]) -> None:
        """The file first: an answer that could not be saved does not count."""
        msgspec.structs.replace(self.stored, answers=answers).save(self._output)
        self.stored.answers = answers

    def _observed(self, frames: int) -> Iterator[Run]:
        for number, frame in enumerate(list(self.stored.frames)):
            if self._stopping.is_set():
                return
            path = self.picture(number)
            yield self._scan.remember(Still(frame.name, read_bytes(path, "reviewed frame"), path.suffix))
        room = max(frames - len(self.stored.frames), 0)
        for still, observed in islice(self._scan.new_frames(frames, self._stopping), room):
            file = f"{frames_folder(self._output.path).name}/{still.file_name}"
            # The name holds a digest of the content, so a file that has it is this very picture.
            if not (path := self._output.path.parent / file).exists():
                Output(path).write(still.content)
            with self._lock:
                self.stored.frames.append(StoredFrame(still.name, file, *observed.image_sizes[0].tolist()))
            yield observed

    def _gather(self, seen: list[Run]) -> None:
        if not any(len(frame.survivors) for frame in seen):
            return
        run = join_runs(seen)
        prior = Prior.of(self._scan.detector.calibrator, run, self.stored.answer_table(self.stored.answers))
        chooser = Chooser(Candidates.of(run, starts_for(run, prior, self._eligible)[0], self._eligible))
        with self._lock:
            asked = self._among_frames([*self.stored.answers, *(item.answer for item in self._pending)], run)
            rows = locate(asked, run)
            for row in rows[rows >= 0].tolist():
                chooser.take(row)
            self._run, self._chooser = run, chooser
            self.refit()

    def _among_frames(self, answers: list[Answer], run: Run) -> Answers:
        """Those on the frames that the run has reached, in its classes."""
        index = {name_key(name): number for number, name in enumerate(run.info.class_names)}
        new_ids = np.array([index.get(name_key(name), -1) for name in self.stored.class_names])
        table = self.stored.answer_table(answers).for_classes(new_ids, len(run.info.class_names))
        return table[table.image < len(run.image_names)]

    def _draw(self) -> Answer | None:
        if self._run is None or self._chooser is None:
            return None
        is_early = self.scanning and len(self._run.image_names) < self.answered + _LEAD_IN_FRAMES
        if is_early and self._chooser.supply < _LEAST_SUPPLY:
            return None
        if (drawn := self._chooser.draw(self._random)) is None:
            return None
        found = self._run.survivors
        return Answer(
            frame=int(found.image[drawn.row]),
            class_name=self._run.info.class_names[found.class_id[drawn.row]],
            xyxy=_corners(found.xyxy[drawn.row]),
            rivals=tuple(map(_corners, rivals_of(self._run, drawn.row))),
            correct=None,
            scope=self._scope,
            chance=drawn.chance,
            frames=drawn.frames,
            copies=drawn.copies,
        )


def frames_folder(answers_file: Path) -> Path:
    return answers_file.with_name(f"{answers_file.stem}.frames")


def _corners(box: np.ndarray) -> Corners:
    left, top, right, bottom = box.astype(float).round(3).tolist()
    return left, top, right, bottom
