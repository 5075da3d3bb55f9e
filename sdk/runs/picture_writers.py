"""`detect`'s results drawn on their frames: a folder of pictures, or a video."""

import re
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Output, Outputs
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.frames.drawing import draw
from edgecal.runtime.frames.sources import Frames, Source
from edgecal.runtime.frames.streaming import StreamResult
from edgecal.sdk.runs.writing import Progress, Write, drafted

_PNG_HEADER_BYTES = 33
# A video stops while the disk still has room for its buffered frames and its index.
_RESERVE_BYTES, _INDEX_BYTES_PER_FRAME = 1 << 20, 32


class PictureNames:
    """Where each frame's picture goes. Those of image files are claimed at once, before any is replaced."""

    def __init__(self, folder: PathLike, source: Source, outputs: Outputs, limit: int | None) -> None:
        self.folder, self._several, self._outputs = Path(folder), source.several, outputs
        self._claimed: dict[tuple[str, int], Output] = {}
        used: set[Path] = set()
        for part in source.parts:
            for index, name in enumerate(_named_files(part)[:limit]):
                path = self._place(part.name, name)
                if path.suffix.lower() not in (".jpg", ".jpeg", ".png") or path in used:
                    path = path.with_name(f"{path.name}.{index}.jpg")
                used.add(path)
                self._claimed[part.name, index] = outputs.claim(path, kinds.PICTURE)
            if not isinstance(part, Frames):
                for path in self._place(part.name, "").glob(f"{'[0-9]' * 6}.jpg"):
                    outputs.check(path, kinds.PICTURE)

    def output_for(self, result: StreamResult) -> Output:
        claimed = self._claimed.get((result.source, result.index))
        return claimed or self._outputs.check(
            self._place(result.source, f"{result.index:06}.jpg"), kinds.PICTURE
        )

    def _place(self, source: str, name: str) -> Path:
        # A name comes from a labels file, so it may not lead out of the folder.
        parts = re.split(r"[/\\:]", f"{source}/{name}" if self._several else name)
        return self.folder.joinpath(*(part for part in parts if part.strip(".")))


def _named_files(source: Source) -> Sequence[str]:
    return source.names or () if isinstance(source, Frames) else ()


@contextmanager
def pictures(names: PictureNames, progress: Progress) -> Iterator[Write]:
    def write(result: StreamResult) -> None:
        output = names.output_for(result)
        output.write(encode_drawn(draw(result.frame, result.detections), output.path.suffix))

    yield write
    if progress.frames:
        progress.written.append(str(names.folder))


def encode_drawn(pixels: np.ndarray, suffix: str) -> bytes:
    """A JPEG or PNG file with the comment by which a later run knows that it may replace it."""
    content = cv2.imencode(suffix, pixels)[1].tobytes()
    if suffix.lower() == ".png":
        place, text = _PNG_HEADER_BYTES, b"Comment\0" + kinds.DRAWN_MARK
        chunk = b"tEXt" + text
        comment = len(text).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
    else:
        # JFIF's own segment must come first.
        place = 4 + int.from_bytes(content[4:6], "big")
        comment = b"\xff\xfe" + (len(kinds.DRAWN_MARK) + 2).to_bytes(2, "big") + kinds.DRAWN_MARK
    return content[:place] + comment + content[place:]


def claim_videos(path: PathLike, source: Source, outputs: Outputs) -> dict[str, Output]:
    """By source. Of several sources, each gets a video of its own: NAME.1.mp4 and so on."""
    place = Path(path)
    if not source.several:
        return {source.name: outputs.claim(place, kinds.VIDEO)}
    return {
        part.name: outputs.claim(place.with_suffix(f".{number}{place.suffix}"), kinds.VIDEO)
        for number, part in enumerate(source.parts, 1)
    }


@contextmanager
def videos(files: Mapping[str, Output], source: Source, progress: Progress) -> Iterator[Write]:
    rates = {part.name: part.rate for part in source.parts}
    writers: dict[str, Write] = {}
    with ExitStack() as opened:

        def write(result: StreamResult) -> None:
            if result.source not in writers:
                video = _video(files[result.source], rates[result.source], result.size, progress)
                writers[result.source] = opened.enter_context(video)
            writers[result.source](result)

        yield write


@contextmanager
def _video(output: Output, rate: float, size: tuple[int, int], progress: Progress) -> Iterator[Write]:
    """OpenCV reports no failure to write, so the disk is watched and the finished file is read back."""
    codec = cv2.VideoWriter.fourcc(*("MJPG" if output.path.suffix.lower() == ".avi" else "mp4v"))
    frames = 0

    def check_room() -> None:
        if shutil.disk_usage(draft.parent).free < _RESERVE_BYTES + _INDEX_BYTES_PER_FRAME * frames:
            raise EdgecalError(f"Cannot write {output}: the disk is full. Free some space, or use another.")

    def write(result: StreamResult) -> None:
        nonlocal frames
        check_room()
        encoder.write(cv2.resize(draw(result.frame, result.detections), size))
        frames += 1

    with drafted(output, progress) as draft:
        check_room()
        encoder = cv2.VideoWriter(str(draft), codec, rate, size)
        if not encoder.isOpened():
            raise EdgecalError(f"OpenCV cannot write {output}. Name an .mp4 or .avi file.")
        try:
            yield write
        finally:
            encoder.release()
        if _playable_frames(draft) < frames:
            raise EdgecalError(
                f"Cannot write {output}: the video came out cut short, so it was not kept. "
                "Check that the disk has room, and that no limit on a file's size applies."
            )
        with draft.open("ab") as file:
            file.write(_video_mark(output.path.suffix.lower()))


def _playable_frames(path: Path) -> int:
    from edgecal.runtime.frames.containers import is_whole

    if is_whole(path) is False:
        return 0
    video, count = cv2.VideoCapture(str(path)), 0
    # Counting packets, undecoded, takes a moment even for hours of video.
    video.set(cv2.CAP_PROP_FORMAT, -1)
    while video.grab():
        count += 1
    video.release()
    return count


def _video_mark(suffix: str) -> bytes:
    """The mark, in the kind of padding that this container's readers skip."""
    mark = kinds.DRAWN_MARK
    if suffix == ".avi":
        return b"JUNK" + len(mark).to_bytes(4, "little") + mark
    if suffix in (".mkv", ".webm"):
        return bytes([0xEC, 0x80 | len(mark)]) + mark
    if suffix == ".ts":
        return (b"\x47\x1f\xff\x10" + mark).ljust(188, b"\xff")
    return (len(mark) + 8).to_bytes(4, "big") + b"free" + mark
