"""The detector families, one file each. To add one, write its `Family` and list it here."""

from edgecal.exporters.sources.families import owl_vit, ultralytics_yolo, yolo_world, yolox

FAMILIES = (yolo_world.FAMILY, ultralytics_yolo.FAMILY, yolox.FAMILY, owl_vit.FAMILY)
