"""Models, calibrators and runs as plain values, for `inspect`, `--json` and the server."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.formats.identity import Identity, is_padding
from edgecal.runtime.formats.run import Run
from edgecal.runtime.formats.spec import ModelSpec


def shown_classes(vocabulary: Iterable[str]) -> list[str]:
    return [name for name in vocabulary if not is_padding(name)]


def describe_model(spec: ModelSpec) -> dict[str, Any]:
    return {
        "target": spec.target,
        "precision": spec.precision,
        "head": spec.head,
        **_describe_identity(spec.identity),
        "max_prompts": spec.prompts.max_prompts if spec.prompts else None,
        "frozen": _describe_frozen(spec) if spec.frozen else False,
        "calibrator": describe_calibrator(spec.calibrator) if spec.calibrator else None,
        "regressor": spec.regressor is not None,
    }


def describe_calibrator(calibrator: Calibrator, alone: bool = False) -> dict[str, Any]:
    """`alone` adds the detector that it belongs to."""
    tables, names = calibrator.tables, calibrator.class_names
    answered = [name for name, basis in zip(names, calibrator.basis, strict=True) if basis == "answers"]
    data: dict[str, Any] = {
        "method": calibrator.method,
        "correct": calibrator.correct,
        "verified": calibrator.identity is not None,
        "temperature": tables.temperature,
        "classes_with_own_curves": len(tables.classes),
        "classes_from_answers": shown_classes(answered),
        "estimated_classes": list(calibrator.estimated_classes),
        "context": list(tables.context),
        "thresholds": {name: stored.description for name, stored in calibrator.thresholds.items()},
        "threshold_values": {
            key: {name: x for name, x in zip(names, stored.values, strict=True) if not is_padding(name)}
            for key, stored in calibrator.thresholds.items()
        },
        "reports_drift": calibrator.reference is not None,
        **{name: calibrator.fit[name] for name in ("source", "images", "notes") if name in calibrator.fit},
    }
    if alone:
        data |= _describe_identity(calibrator.identity) if calibrator.identity else {"classes": names}
    return data


def describe_run(run: Run) -> dict[str, Any]:
    info = run.info
    data: dict[str, Any] = {
        "source": info.source,
        "shard": f"{info.shard[0]}/{info.shard[1]}",
        "images": len(run.image_names),
        "detections": len(run.survivors),
        "labelled_objects": None if run.labels is None else int((~run.labels.crowd).sum()),
    }
    if run.answers is not None:
        data["answers"] = len(run.answers)
    if info.identity:
        if run.logit_counts is not None:
            budget, survivors = info.identity.budget, np.bincount(run.survivors.image)
            data["images_that_filled_the_candidates"] = int((run.logit_counts >= budget.candidates).sum())
            data["images_that_filled_the_survivors"] = int((survivors >= budget.survivors).sum())
        data |= _describe_identity(info.identity)
    recorded = {"backend": info.backend, "family": info.family, "strength": info.strength}
    return data | {"messages": list(info.messages)} | {k: x for k, x in recorded.items() if x is not None}


def _describe_frozen(spec: ModelSpec) -> dict[str, Any]:
    from edgecal.runtime.calibration.table_inputs import class_thresholds

    built_in = class_thresholds(spec.threshold or 0.0, spec.identity.vocabulary, spec.calibrator)
    return {
        "frame_size": spec.frame_size,
        "threshold": spec.threshold,
        "lowest_threshold": round(float(built_in.min()), 6),
        "batch": spec.batch,
        "input_format": spec.input_format,
    }


def _describe_identity(identity: Identity) -> dict[str, Any]:
    return {
        "weights": identity.weights[:12],
        "int8_ranges": identity.int8_ranges and identity.int8_ranges[:12],
        "input_size": "x".join(map(str, identity.input_size)),
        "budget": msgspec.structs.asdict(identity.budget),
        "padding_prompts": sum(map(is_padding, identity.vocabulary)),
        "classes": shown_classes(identity.vocabulary),
    }
