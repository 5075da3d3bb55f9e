"""Running a frame again where one run was not enough: for a long chain of overlaps, or for a crowd.

The graph does all the post-processing. The host only hands it the next pairs to look at.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from edgecal.runtime.calibration.tables import logit
from edgecal.runtime.formats import spec as tensors
from edgecal.runtime.formats.spec import NO_PAIR, ModelSpec, Status, SurvivorColumn
from edgecal.runtime.inference.inputs import Inputs

# No frame is searched beyond this many pairs, or in more steps than this; its result is then truncated.
MOST_PAIRS, MOST_STEPS = 1 << 17, 128
_GROWTH = 4


class FrameOutputs(Mapping[str, np.ndarray]):
    """One frame's share of the outputs, with a batch axis of one. The next run may overwrite the arrays."""

    def __init__(self, outputs: Mapping[str, np.ndarray], place: int, kept: Inputs | None = None) -> None:
        self._outputs, self._rows, self._kept = outputs, slice(place, place + 1), kept or {}

    def __getitem__(self, name: str) -> np.ndarray:
        # A GPU's output is downloaded only when it is read.
        return self._kept[name] if name in self._kept else self._outputs[name][self._rows]

    def __contains__(self, name: object) -> bool:
        return name in self._outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)


def status_of(outputs: Mapping[str, np.ndarray]) -> int:
    return int(outputs[tensors.STATUS][0]) if tensors.STATUS in outputs else 0


def is_settled(outputs: Mapping[str, np.ndarray]) -> bool:
    return tensors.SETTLED not in outputs or bool(outputs[tensors.SETTLED][0])


def is_finished(outputs: Mapping[str, np.ndarray]) -> bool:
    status = status_of(outputs)
    return bool(status & Status.NOT_FINITE) or (is_settled(outputs) and not status & Status.NEEDS_CANDIDATES)


class Progress:
    """One frame on its way through several runs."""

    def __init__(self, spec: ModelSpec, inputs: Inputs) -> None:
        self.inputs = inputs
        """For the next run."""
        self.kept: Inputs = {}
        """Outputs of earlier runs that the last one lacks."""
        self._spec, self._steps = spec, 0
        self._waiting: np.ndarray | None = None

    def advance(self, outputs: Mapping[str, np.ndarray]) -> bool:
        """Make the inputs of another run, if one is needed and can help."""
        if is_finished(outputs):
            return False
        if not is_settled(outputs):
            self.inputs[tensors.NMS_START] = outputs[tensors.NMS_STATE].copy()
            return True
        if self._spec.profile.fixed_shapes:
            return self._give_next_pairs(outputs)
        most = self.inputs[tensors.MOST_CANDIDATES]
        self.inputs[tensors.MOST_CANDIDATES] = np.minimum(most * _GROWTH, MOST_PAIRS)
        return bool(most[0] < MOST_PAIRS)

    def _give_next_pairs(self, outputs: Mapping[str, np.ndarray]) -> bool:
        """The survivors so far stay in front, and the best pairs not yet seen fill the other rows."""
        budget = self._spec.identity.budget
        count = np.count_nonzero(outputs[tensors.SURVIVORS][0, :, SurvivorColumn.LOGIT] > tensors.EMPTY)
        room = budget.candidates - count
        if room == 0 or self._steps == MOST_STEPS:
            return False
        self._steps += 1
        anchors, classes = outputs[tensors.PAIRS][0].astype(np.int32)
        pairs = anchors * self._spec.class_slots + classes
        if self._waiting is None:
            self._waiting = _waiting_pairs(outputs[tensors.PAIR_SCORES].ravel(), budget.floor, seen=pairs)
            self.kept[tensors.LOGITS] = outputs[tensors.LOGITS].copy()
        if status_of(outputs) & Status.TOO_MANY_SURVIVORS:
            self.kept[tensors.TRUNCATED] = np.ones(1, np.int32)
        given = np.concatenate([pairs[:count], self._waiting[:room]]).astype(np.int32)
        self._waiting = self._waiting[room:]
        self.inputs |= {
            tensors.GIVEN_PAIRS: np.pad(given, (0, budget.candidates - len(given)), constant_values=NO_PAIR)[
                None
            ],
            tensors.GIVEN_SURVIVORS: np.array([count], np.int32),
            tensors.GIVEN_SUMS: outputs[tensors.SUPPRESSED_SUMS] * (np.arange(budget.survivors) < count),
            tensors.NMS_START: np.ones((1, budget.candidates), np.float32),
        }
        return True


def _waiting_pairs(logits: np.ndarray, floor: float, seen: np.ndarray) -> np.ndarray:
    """The places of the logits above the floor, best first, without those `seen`."""
    above = logits > float(logit(floor))
    above[seen] = False
    places = np.flatnonzero(above)
    return places[np.argsort(-logits[places].astype(np.float32), kind="stable")]
