"""The tail alone as a backend, fed made-up scores and boxes in place of a network's."""

from functools import cache

import numpy as np
from msgspec.structs import replace

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.graph.editing import runner
from edgecal.exporters.tail.candidates import Limits, ScoreTable
from edgecal.exporters.tail.context import FEATURES
from edgecal.exporters.tail.cpu_candidates import table_candidates
from edgecal.exporters.tail.fixed_candidates import fixed_candidates
from edgecal.exporters.tail.outputs import add_tail
from edgecal.runtime import Calibrator, Detector
from edgecal.runtime.formats.identity import Budget, Identity
from edgecal.runtime.formats.spec import ModelSpec
from edgecal.runtime.formats.targets import PROFILES
from edgecal.runtime.inference.inputs import input_values

BUDGET, SIDE = Budget(candidates=90, survivors=40), 256
FRAME = np.zeros((SIDE, SIDE, 3), np.uint8)


@cache
def tail(target, anchors, classes, budget, rounds):
    graph, profile = Builder(), PROFILES[target]
    scores, boxes = graph.input("scores", (anchors, classes)), graph.input("boxes", (anchors, 4))
    table, limits = ScoreTable(scores, anchors, classes, boxes.take, False), Limits.declare(graph, budget)
    found = fixed_candidates(table, budget) if profile.fixed_shapes else table_candidates(table, limits)
    add_tail(found, limits, classes, profile, rounds, True)
    return runner(graph.model())


class MadeUp:
    name = "made up"

    def __init__(self, target, scores, boxes, tables=None, budget=BUDGET, rounds=16, frozen_at=None):
        names = tuple(f"class {index}" for index in range(scores.shape[1]))
        self.spec = ModelSpec(
            identity=Identity("", names, (SIDE, SIDE), budget=budget),
            target=target,
            head="",
            context=FEATURES,
            calibrator=tables and Calibrator(method="test", class_names=names, tables=tables),
        )
        self.inputs, self.runs = {"scores": np.float32(scores), "boxes": np.float32(boxes)}, 0
        self._run = tail(target, *scores.shape, budget, rounds)
        if frozen_at is not None:
            self.inputs |= input_values(self.spec, frozen_at, None)
            self.spec = replace(self.spec, frozen=True, threshold=frozen_at)

    def detector(self):
        return Detector(self, monitor=False)

    def set_inputs(self, values):
        self.inputs |= values

    def run(self, image):
        self.runs += 1
        return self._run(self.inputs)

    def close(self):
        pass
