"""What the options on labels can be. Nothing is imported, so that `--help` stays quick."""

BOX_FORMATS = {
    "xywh": "left, top, width, height",
    "xyxy": "left, top, right, bottom",
    "cxcywh": "centre x, centre y, width, height",
    "yxyx": "top, left, bottom, right",
}
RESULTS_IDS = {
    "labels": "the labels' own category ids",
    "index": "each class's place in the labels' list, counted from 0",
    "index+1": "each class's place in the labels' list, counted from 1",
    "coco": "COCO's ids, 1 to 90, for labels that list its 80 classes",
    "coco-index": "each class's place among COCO's 80, counted from 0",
    "coco-index+1": "each class's place among COCO's 80, counted from 1",
}
EMPTY_IMAGES = ("skip", "background")
