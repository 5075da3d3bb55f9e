"""How soon `edgecal review` asks its first question on an hour of video, and how fast it takes an answer."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from common import arguments, print_machine, print_table

from edgecal import sdk

ANSWERS = 60


def hour_of_video(data: Path, work: Path) -> Path:
    """A minute of photos as 720p H.264 with a key frame every 250, sixty times. Needs ffmpeg."""
    if not (hour := work / "hour.mp4").exists():
        photos = sorted((data / "coco/images").resolve().glob("*.jpg"))[:120]
        (listing := work / "photos.txt").write_text("".join(f"file '{x}'\nduration 0.5\n" for x in photos))
        ffmpeg, minute = ["ffmpeg", "-v", "error", "-y"], work / "minute.mp4"
        fitted = "scale=1280:720:force_original_aspect_ratio=increase,crop=1280:720,format=yuv420p"
        encoding = ["-vf", fitted, "-r", "25", "-c:v", "libx264", "-preset", "ultrafast", "-g", "250"]
        subprocess.run([*ffmpeg, "-f", "concat", "-safe", "0", "-i", listing, *encoding, minute], check=True)
        subprocess.run([*ffmpeg, "-stream_loop", "59", "-i", minute, "-c", "copy", hour], check=True)
    return hour


def sitting(model: Path, video: Path, folder: Path) -> list[str]:
    """Answers arrive ten a second, while the scan goes on."""
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "edgecal.cli", "review", model, video, "-o", folder / "answers.json"]
    start, first, replies = time.perf_counter(), None, []
    with subprocess.Popen(
        [*command, "--no-browser"], stderr=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        url = re.search(r"http://\S+", process.stderr.readline().decode())[0]
        while len(replies) < ANSWERS:
            if questions := json.load(urlopen(f"{url}/state"))["questions"]:
                asked = time.perf_counter()
                first = first or asked - start
                reply = {"question": questions[0]["number"], "correct": len(replies) % 3 > 0}
                urlopen(f"{url}/answer", json.dumps(reply).encode()).read()
                replies.append(1000 * (time.perf_counter() - asked))
            time.sleep(0.1)
        urlopen(f"{url}/finish", b"{}").read()
        process.communicate()
    return [f"{first:.1f}", f"{np.median(replies):.0f}", f"{max(replies):.0f}"]


def main() -> None:
    given = arguments(__doc__).parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    video, source = hour_of_video(given.data, given.work), given.data / "models/world_n_coco80.onnx"
    if not (exported := given.work / "world.onnx").exists():
        sdk.export(source, exported)
    models = {"Exported": exported, "As it came": source}
    rows = [[name, *sitting(model, video, given.work / "sitting")] for name, model in models.items()]
    print_machine()
    print_table("Review", ["The stand-in", "First question, s", "Saving an answer, ms", "Slowest, ms"], rows)


if __name__ == "__main__":
    main()
