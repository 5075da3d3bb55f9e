"""The answers that `edgecal review` stores."""

import re
from dataclasses import replace
from pathlib import Path

from edgecal.runtime.errors import EdgecalError
from edgecal.sdk.datasets.dataset import Dataset
from edgecal.sdk.datasets.formats.common import only_file
from edgecal.sdk.datasets.reading import Reading


def recognises(file: Path, start: str) -> bool:
    return re.search(r'"format"\s*:\s*"edgecal\.answers"', start) is not None


def read(files: list[Path], reading: Reading) -> Dataset:
    from edgecal.sdk.reviewing.answers import read_answers

    file = only_file(files, reading)
    replace(reading.options, images=None, class_map=None).refuse(f"the answers in {file}")
    reading.files[file] = None
    data, paths = read_answers(file), []
    for name in data.image_names:
        if (path := reading.finder.image(name, file)) is None:
            raise EdgecalError(
                f"Cannot find the frame {name!r} of {file}. "
                "Keep the folder of frames beside the answers, or name it with --images."
            )
        paths.append(path)
    return replace(data, image_paths=tuple(paths))
