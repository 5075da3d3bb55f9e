"""Defaults that both the Python calls and `--help` state. Nothing is imported, so that help stays quick."""

THRESHOLD = 0.25

# The candidate budget.
FLOOR = 0.001
CANDIDATES = 1024
NMS_IOU = 0.7
SURVIVORS = 300
NMS_ROUNDS = 12

METHOD = "splines"
CORRECT = "0.5"
GUARANTEE = 0.9
TTA_SCALES = (0.75, 1.0, 1.25)

WORKSPACE_MIB = 1024
BENCH_FRAMES = 200
BENCH_WARMUP = 20

RECONNECT_SECONDS = 60.0

HOST = "127.0.0.1"
PORT = 8000
MAX_UPLOAD_BYTES = 32 << 20
MAX_UPLOAD_PIXELS = 64_000_000
MAX_QUEUE = 32

DEMO_FOLDER = "edgecal-demo"
