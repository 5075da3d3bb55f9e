import os
import threading
import zipfile

import numpy as np
import pytest

from edgecal.runtime import Calibrator, EdgecalError
from edgecal.runtime.calibration.tables import Tables
from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import read_arrays
from edgecal.runtime.common.outputs import Outputs

CALIBRATOR = Calibrator(method="test", class_names=("a",), tables=Tables())


def test_only_an_earlier_output_of_the_same_kind_is_replaced(tmp_path, calibrated, scenes):
    files = {
        kinds.MODEL: calibrated,
        kinds.CALIBRATOR: calibrated.with_suffix(".calibrator.json"),
        kinds.RUN: calibrated.with_suffix(".run.npz"),
        kinds.REPORT: calibrated.with_suffix(".report.html"),
        kinds.PICTURE: scenes.parent / "images/00000.jpg",
    }
    every_kind = [kind for kind in vars(kinds).values() if isinstance(kind, kinds.Kind)]
    for own_kind, path in [*files.items(), (None, scenes)]:
        assert [kind for kind in every_kind if kind.includes(path)] == ([own_kind] if own_kind else [])
    (tmp_path / "notes.json").write_text('{"mine": true}')
    with pytest.raises(EdgecalError, match="--overwrite"):
        CALIBRATOR.save(tmp_path / "notes.json")
    assert (tmp_path / "notes.json").read_text() == '{"mine": true}'
    CALIBRATOR.save(tmp_path / "notes.json", overwrite=True)
    CALIBRATOR.save(tmp_path / "notes.json")
    assert Calibrator.load(tmp_path / "notes.json") == CALIBRATOR


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_replaced_under_any_of_its_names(tmp_path, link):
    CALIBRATOR.save(tmp_path / "input.json")
    link(tmp_path / "input.json", tmp_path / "other.json")
    with pytest.raises(EdgecalError, match="replace an input"):
        Outputs([tmp_path / "input.json"], overwrite=True).claim(tmp_path / "other.json", kinds.CALIBRATOR)
    outputs = Outputs(overwrite=True)
    outputs.claim(tmp_path / "other.json", kinds.CALIBRATOR)
    with pytest.raises(EdgecalError, match="replace an input"):
        outputs.protect([tmp_path / "input.json"])


def test_one_name_cannot_serve_two_outputs(tmp_path):
    outputs = Outputs(overwrite=True)
    outputs.claim(tmp_path / "new/a.json", kinds.RESULTS)
    with pytest.raises(EdgecalError, match="two outputs"):
        outputs.claim(tmp_path / "new/../new/a.json", kinds.JSON_LINES)
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_through(tmp_path, run):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: (tmp_path / "copy.npz").write_bytes(pipe.read_bytes()))
    reader.start()
    run.save(pipe)
    reader.join()
    assert pipe.is_fifo() and np.array_equal(type(run).load(tmp_path / "copy.npz").logits, run.logits)


def test_a_replaced_file_keeps_its_link_and_permissions_and_survives_a_failure(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    CALIBRATOR.save(real)
    real.chmod(0o600)
    link.symlink_to(real)
    CALIBRATOR.save(link)
    with pytest.raises(ZeroDivisionError), Outputs().claim(link, kinds.CALIBRATOR).open() as file:
        file.write(b"half" * (1 // 0))
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and Calibrator.load(real) == CALIBRATOR
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_a_crafted_npz_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "bomb.npz", x=np.zeros(300 << 20, np.uint8))
    with zipfile.ZipFile(tmp_path / "false.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**15,)}
        )
    for name, reason in (("bomb.npz", "would expand to 300 MiB"), ("false.npz", "not an NPZ file")):
        with pytest.raises(EdgecalError, match=reason):
            read_arrays(tmp_path / name, "run")
