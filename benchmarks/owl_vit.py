"""OWL-ViT from the hub: raw scores against transformers', and calibration as pycocotools judges it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import arguments, print_table

from edgecal import sdk
from edgecal.runtime import Detector, Run
from edgecal.runtime.calibration.tables import sigmoid
from edgecal.sdk.scoring.validation import calibrated_scores

MODEL = "google/owlvit-base-patch32"
FIGURES = {
    "working_ece": "Working ECE",
    "size_ece": "Size ECE",
    "brier": "Brier",
    "ap50": "AP50",
    "map": "mAP",
}
COMPARED_IMAGES = 4


def judged(run: Run, scores: np.ndarray, labels: Path, results: Path, judge: Path) -> list[float]:
    """The figures of the run's boxes with these scores, by a script that knows nothing of edgecal."""
    truth, found = json.loads(labels.read_text()), run.survivors
    images = {Path(image["file_name"]).name: image["id"] for image in truth["images"]}
    categories = {category["name"]: category["id"] for category in truth["categories"]}
    boxes = np.hstack([found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]]).tolist()
    rows = [
        {
            "image_id": images[Path(run.image_names[image]).name],
            "category_id": categories[run.info.class_names[class_id]],
            "bbox": box,
            "score": score,
        }
        for image, class_id, box, score in zip(
            found.image, found.class_id, boxes, scores.tolist(), strict=True
        )
    ]
    results.write_text(json.dumps(rows))
    done = subprocess.run([sys.executable, judge, labels, results], capture_output=True, check=True)
    return [json.loads(done.stdout)[name] for name in FIGURES]


def gaps_to_transformers(model: Path, images: list[Path]) -> list[list[str]]:
    import torch
    import transformers
    from PIL import Image

    network = transformers.OwlViTForObjectDetection.from_pretrained(MODEL)
    resizers = {
        "Pillow": transformers.OwlViTImageProcessorPil,
        "torchvision": transformers.OwlViTImageProcessor,
    }
    with Detector(model) as detector:
        results = [detector(path, 0) for path in images]
    prompts = [f"a photo of a {name}" for name in detector.class_names]
    text = transformers.CLIPTokenizer.from_pretrained(MODEL)(prompts, padding=True, return_tensors="pt")
    rows = []
    for name, resizer in resizers.items():
        gaps = []
        for path, ours in zip(images, results, strict=True):
            picture = Image.open(path).convert("RGB")
            with torch.no_grad():
                theirs = network(**text, **resizer.from_pretrained(MODEL)(picture, return_tensors="pt"))
            centres, sizes = np.hsplit(theirs.pred_boxes[0].numpy(), 2)
            corners = np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1) * (picture.size * 2)
            distances = np.abs(ours.xyxy[:, None] - corners).max(axis=2)
            scores = theirs.logits[0].sigmoid().numpy()[distances.argmin(axis=1), ours.class_id]
            gaps.append([np.abs(scores - ours.raw_confidence).max(), distances.min(axis=1).max()])
        rows.append([name, *(f"{gap:.1g}" for gap in np.max(gaps, axis=0))])
    return rows


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    coco, model, test = options.data / "coco", options.work / "owl.onnx", options.work / "owl-test.run.npz"
    if not model.exists():
        sdk.calibrate(MODEL, coco / "fit.json", model, classes="coco")
    run = Run.load(test) if test.exists() else sdk.collect(model, coco / "test.json", test)
    with Detector(model) as detector:
        calibrated = calibrated_scores(detector.calibrator.tables, run.survivors)
    files = (coco / "test.json", options.work / "owl-results.json", options.data.parent / "tools/score.py")
    variants = {"Raw": sigmoid(run.survivors.logit), "Calibrated": calibrated}
    rows = [[name, *judged(run, scores, *files)] for name, scores in variants.items()]
    print_table("On COCO's test images", ["", *FIGURES.values()], rows)
    images = [coco / "images" / Path(name).name for name in run.image_names[:COMPARED_IMAGES]]
    header = ["transformers resizes with", "Largest gap in raw score", "In a box, pixels"]
    print_table("Against transformers", header, gaps_to_transformers(model, images))
