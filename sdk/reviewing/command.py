"""`review`: from footage without labels to an answers file."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgecal.runtime.common import defaults
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Output, Outputs, is_stream, naming_failures
from edgecal.runtime.common.reports import Block, with_progress
from edgecal.runtime.detector import Detector
from edgecal.runtime.errors import EdgecalError, needs_extra
from edgecal.sdk.reviewing import settings
from edgecal.sdk.reviewing.answers import ANSWERS, AnswersFile
from edgecal.sdk.reviewing.footage import Footage, named_classes, opened_scan
from edgecal.sdk.reviewing.model.evidence import LEAST_ANSWERS
from edgecal.sdk.reviewing.questions import MORE_ANSWERS, Certainty, Question
from edgecal.sdk.reviewing.session import Session, frames_folder


@dataclass(frozen=True)
class Review:
    """What an answers file holds after a review."""

    output: str
    frames: int
    yes: int
    no: int
    unsure: int
    certainty: Certainty | None
    """How sure the calibration is by now. None before there are answers on confident boxes."""
    next_command: str
    notes: tuple[str, ...]

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self) | {"answers": self.yes + self.no + self.unsure, "notes": list(self.notes)}


def review(
    model: PathLike | Detector,
    source: Footage,
    output: PathLike,
    questions: int = settings.QUESTIONS,
    answer: Callable[[Question], bool | None] | None = None,
    *,
    classes: Iterable[str] | None = None,
    frames: int = settings.FRAMES,
    seed: int = 0,
    host: str = defaults.HOST,
    port: int = 0,
    token: str | None = None,
    open_browser: bool = True,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> Review:
    """Ask whether chosen boxes are right, and save each answer at once. The same call again resumes.

    Args:
        model: A detector, exported or not. Its calibrator, if it has one, guides the questions.
        source: A video, folder, camera, stream, data set or list of frames. Any labels are ignored.
        output: The answers file, which `calibrate` takes. Its frames go into NAME.frames beside it.
        questions: How many answers to have in the end, counting those that the file holds.
        answer: Takes the person's place: returns True, False or None (unsure) for each question.
            Without it, a page is served until the person finishes.
        classes: Ask about these classes only.
        frames: How many distinct frames to draw the questions from.
        seed: Another seed draws other questions.
        host: Where the page listens. Any address that other machines can reach needs a token.
        port: The page's port. 0 takes a free one.
        token: What the page must be given. By default, the variable EDGECAL_TOKEN.
        open_browser: Whether to open the page, as well as print its address.
        backend: What runs the model. By default the file decides.
        threads: CPU threads for the model.
        overwrite: Whether `output` may replace another kind of file, or answers on other footage.

    Returns:
        The counts of answers, and how sure the calibration is.

    Raises:
        EdgecalError: The model or footage cannot be read, the model finds nothing to ask about, or
            `output` cannot or must not be written.
    """
    if questions < 1 or frames < 1 or seed < 0:
        raise EdgecalError(
            "Expected at least 1 question and 1 frame, and a seed of 0 or more; "
            f"got {questions}, {frames} and {seed}."
        )
    outputs = Outputs([model, source], overwrite)
    file = outputs.claim(output, ANSWERS)
    if is_stream(file.path) or file.path.suffix.lower() != ".json":
        raise EdgecalError(f"The answers file is read again as a data set, so name a .json file, not {file}.")
    with opened_scan(model, source, outputs, backend, threads) as scan:
        eligible = named_classes(scan.detector, classes)
        with _sole_use(frames_folder(file.path)):
            stored = _resumed(file, scan.source.name, overwrite)
            session = Session(scan, stored, file, eligible, questions, seed)
            named = "MODEL" if isinstance(model, Detector) else str(model)
            next_command = shlex.join(
                ["edgecal", "calibrate", named, str(file), "-o", _calibrated_name(named)]
            )
            try:
                if answer is None:
                    with needs_extra("serve", "The review page"):
                        from edgecal.sdk.reviewing.page.server import serve_page
                    scanning = session.scan(frames, eagerly=True)
                    serve_page(session, scanning, next_command, host, port, token, open_browser)
                else:
                    for _ in with_progress(session.scan(frames, eagerly=False), "Scanning", frames):
                        pass
                    _ask(session, answer)
            finally:
                if stored.frames:
                    session.save()
            return _result(session, str(file), next_command, scan.notes)


def render_review(result: Review) -> list[Block]:
    blocks: list[Block] = [
        f"{result.output} holds {result.yes} yes, {result.no} no and {result.unsure} unsure, "
        f"drawn from {result.frames} frames."
    ]
    if certainty := result.certainty:
        blocks.append(
            f"Confidences will be true to within about {certainty.margin:.0f} points; "
            f"{MORE_ANSWERS} more answers would make that {certainty.later_margin:.0f}."
        )
    enough = result.yes + result.no >= LEAST_ANSWERS
    return [*blocks, *result.notes, f"Next: {result.next_command}" if enough else "Run this again to go on."]


def _ask(session: Session, answer: Callable[[Question], bool | None]) -> None:
    while upcoming := session.upcoming(1):
        drawn = upcoming[0].answer
        name, path = session.stored.frames[drawn.frame].name, str(session.picture(drawn.frame))
        reply = answer(Question(name, drawn.class_name, drawn.xyxy, drawn.rivals, path))
        if not (reply is None or isinstance(reply, bool | np.bool_)):
            raise EdgecalError(f"The answer function must return True, False or None; it returned {reply!r}.")
        session.answer(upcoming[0].number, None if reply is None else bool(reply))


def _result(session: Session, output: str, next_command: str, notes: list[str]) -> Review:
    stored = session.stored
    if not session.stopped_early and session.answered < session.wanted and not session.upcoming(1):
        looked_at = f"the {len(stored.frames)} distinct frames of {stored.source}"
        if not session.answered:
            raise EdgecalError(f"The model finds no box to ask about in {looked_at}. Use other footage.")
        notes.append(f"There is no more to ask about in {looked_at}.")
    session.refit()
    said = [answer.correct for answer in stored.answers]
    counts = said.count(True), said.count(False), said.count(None)
    return Review(output, len(stored.frames), *counts, session.certainty, next_command, tuple(notes))


def _resumed(file: Output, source: str, overwrite: bool) -> AnswersFile:
    if not (file.path.exists() and ANSWERS.recognises(file.path)):
        return AnswersFile(source=source)
    stored = AnswersFile.load(file)
    if stored.source == source:
        return stored
    if stored.answers and not overwrite:
        raise EdgecalError(
            f"{file} holds {len(stored.answers)} answers on {stored.source}, not on {source}. "
            "Choose another name, or add --overwrite to discard them."
        )
    return AnswersFile(source=source)


def _calibrated_name(model: str) -> str:
    return "recalibrated.onnx" if Path(model).name == "calibrated.onnx" else "calibrated.onnx"


@contextmanager
def _sole_use(folder: Path) -> Iterator[None]:
    """Two reviews into one file would each save over the other's answers."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with naming_failures(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise EdgecalError(f"Another review is writing to {folder}. Finish that one first.") from error
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(handle)
        with suppress(OSError):
            folder.rmdir()  # Only if nothing was stored.
