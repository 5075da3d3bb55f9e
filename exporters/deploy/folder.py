"""What the folders for other runtimes have in common."""

import re
from pathlib import Path

from edgecal.runtime.common.kinds import Kind, first_bytes
from edgecal.runtime.formats.identity import is_padding
from edgecal.runtime.formats.spec import ModelSpec

MARK = "# Written by edgecal."
MODEL_FILE, LABELS_FILE = "model.onnx", "labels.txt"
MARKED_TEXT = Kind("configuration", lambda path: MARK.encode() in first_bytes(path).splitlines()[:2])


def labels_kind(config: str) -> Kind:
    """A list of labels has no room for a mark, so ours are those beside a `config` of ours."""
    return Kind("list of labels", lambda path: MARKED_TEXT.recognises(Path(path.parent, config)))


def labels(spec: ModelSpec) -> str:
    """One line for each class id. Readers skip empty lines, and nvinfer splits at semicolons."""
    names = ["(padding)" if is_padding(name) else name for name in spec.identity.vocabulary]
    return "".join(re.sub(r"\s", " ", name).replace(";", ",") + "\n" for name in names)
