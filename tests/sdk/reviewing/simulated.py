"""Answers simulated from COCO labels, by plain code of its own."""

import json
from pathlib import Path

from support import iou


def from_labels(labels):
    document = json.loads(Path(labels).read_text())
    images = {image["id"]: image["file_name"] for image in document["images"]}
    names = {category["id"]: category["name"] for category in document["categories"]}
    objects = {}
    for row in document["annotations"]:
        x, y, width, height = row["bbox"]
        key = images[row["image_id"]], names[row["category_id"]]
        objects.setdefault(key, []).append((x, y, x + width, y + height))

    def answer(question):
        free, taken = list(objects.get((question.image, question.class_name), [])), False
        for box in (*question.rivals, question.xyxy):
            best = max(free, key=lambda thing, box=box: iou(box, thing), default=None)
            if taken := best is not None and bool(iou(box, best) >= 0.5):
                free.remove(best)
        return taken

    return answer
