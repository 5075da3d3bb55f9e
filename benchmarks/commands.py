"""Time and peak memory of the commands on footage and labels, at a usual size and at ten times that.

Most run the demo's detector, whose frames are so cheap that any cost of the command's own shows.
"""

import json
import shutil
from importlib import resources
from pathlib import Path

import cv2
from common import arguments, print_machine, print_table
from scale import measured

from edgecal import sdk
from edgecal.sdk.demo.scenes import CLASS_NAMES, write_scenes

DETECTOR = str(resources.files("edgecal.sdk.demo") / "detector.onnx")
USUAL_FRAMES = 200


def footage(work: Path, frames: int) -> Path:
    """A folder with the same scenes as images, as a video, and labelled in three tools' formats."""
    folder = work / f"footage-{frames}"
    if (folder / "clip.avi").exists():
        return folder
    labels = json.loads(write_scenes(folder / "labels.json", range(frames)).read_text())
    shapes = {image["id"]: [] for image in labels["images"]}
    for box in labels["annotations"]:
        left, top, width, height = box["bbox"]
        shapes[box["image_id"]].append(
            (CLASS_NAMES[box["category_id"] - 1], left, top, left + width, top + height)
        )
    shutil.copytree(folder / "images", folder / "labelme", dirs_exist_ok=True)
    video, cvat = (
        cv2.VideoWriter(str(folder / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, (320, 240)),
        [],
    )
    for image in labels["images"]:
        name, width, height, own = image["file_name"], image["width"], image["height"], shapes[image["id"]]
        video.write(cv2.resize(cv2.imread(str(folder / "images" / name)), (320, 240)))
        drawn = [{"label": x[0], "points": [x[1:3], x[3:]], "shape_type": "rectangle"} for x in own]
        document = {"shapes": drawn, "imagePath": name, "imageWidth": width, "imageHeight": height}
        (folder / "labelme" / name).with_suffix(".json").write_text(json.dumps(document))
        boxes = "".join('<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*x) for x in own)
        cvat.append(f'<image name="{name}" width="{width}" height="{height}">{boxes}</image>')
    video.release()
    (folder / "cvat.xml").write_text(f"<annotations><version>1.1</version>{''.join(cvat)}</annotations>")
    return folder


def reviewed(model: Path, folder: Path, questions: int) -> Path:
    """Answers by a rule of thumb, which is all that a timing needs."""
    answers = folder / "answers.json"
    if not answers.exists():
        sdk.review(
            model, folder / "images", answers, questions, lambda asked: not asked.rivals, frames=questions
        )
    return answers


def commands(data: Path, work: Path, model: Path, live: Path, frames: int) -> dict[str, list[object]]:
    folder, out = footage(work, frames), work / f"written-{frames}"
    shutil.rmtree(out, ignore_errors=True)
    clip, answers = folder / "clip.avi", reviewed(model, folder, frames)
    return {
        "`calibrate`, COCO labels": ["calibrate", DETECTOR, folder / "labels.json", "-o", out / "a.onnx"],
        "`calibrate`, as many answers": ["calibrate", model, answers, "-o", out / "b.onnx"],
        "`collect`, CVAT's XML": ["collect", model, folder / "cvat.xml", "-o", out / "a.npz"],
        "`collect`, LabelMe": ["collect", model, folder / "labelme", "-o", out / "b.npz"],
        "`detect`, a video": ["detect", model, clip, "--jsonl", out / "a.jsonl"],
        "`detect --draw`, a video": ["detect", model, clip, "--draw", out / "a.mp4"],
        "`detect`, two such videos": ["detect", model, clip, clip, "--jsonl", out / "b.jsonl"],
        "`evaluate`, a video without labels": ["evaluate", model, clip],
        "`prelabel`, a quarter of the frames": [
            "prelabel",
            model,
            clip,
            "--frames",
            frames // 4,
            "-o",
            out / "p",
        ],
        "`carry`, the stand-in on an eighth as many": [
            *("carry", live, data / "coco/images", "--prompts", "person,car,dog"),
            *("--limit", frames // 8, "-o", out / "c.json"),
        ],
    }


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    data, work = options.data, options.work / "commands"
    model, live = work / "model.onnx", work / "live.onnx"
    if not live.exists():
        sdk.calibrate(DETECTOR, footage(work, USUAL_FRAMES) / "labels.json", model)
        prompts = {"classes": "coco", "text_embeddings": data / "models/text_coco80.npy", "max_prompts": 80}
        sdk.export(data / "models/world_n.safetensors", work / "raw.onnx", **prompts)
        fitted = sdk.fit(sdk.collect(work / "raw.onnx", data / "coco/fit.json", limit=100))
        sdk.export(work / "raw.onnx", live, calibrator=fitted.calibrator)
    print_machine()
    usual, large = (commands(data, work, model, live, n) for n in (USUAL_FRAMES, 10 * USUAL_FRAMES))
    rows = [[title, measured(*usual[title]), measured(*large[title])] for title in usual]
    print_table("On footage", ["Frames", USUAL_FRAMES, f"{10 * USUAL_FRAMES:,}"], rows)
    source = data / "models/world_n_coco80.onnx"
    alone = {
        f"`export --for {name}`": [
            "export",
            source,
            "--for",
            name,
            "--frame-size",
            "720x1280",
            "-o",
            work / name,
        ]
        for name in ("deepstream", "triton")
    }
    print_table("The stand-in", ["", ""], [[title, measured(*command)] for title, command in alone.items()])
