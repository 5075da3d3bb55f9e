"""What both `check_gpu` and `--help` state. Nothing is imported, so that help stays quick."""

FILE = "gpu-check.json"
FRAMES = 50
MINUTES = 5.0
