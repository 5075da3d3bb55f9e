"""Describing a model, engine, regressor, run or calibrator."""

import zipfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgecal.runtime.backends import ENGINE_SUFFIXES
from edgecal.runtime.calibration.calibrator import Calibrator
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.reports import Report, Table
from edgecal.runtime.formats.identity import Identity, is_padding
from edgecal.runtime.formats.run import Run
from edgecal.runtime.formats.spec import ModelSpec

_MOST_NAMES = 100


def inspect(path: PathLike) -> Report:
    suffix = Path(path).suffix
    if suffix == ".json":
        data = {"kind": "calibrator", **describe_calibrator(Calibrator.load(path), alone=True)}
    elif suffix == ".npz" or zipfile.is_zipfile(path):
        data = {"kind": "run", **describe_run(Run.load(path))}
    elif suffix in ENGINE_SUFFIXES:
        from edgecal.runtime.engine.description import read_engine

        info = read_engine(path)[1]
        data = {"kind": "engine", "backend": "tensorrt", "built_with": info.tensorrt, "built_for": info.gpu}
        data |= describe_model(info.model)
    else:
        data = _describe_onnx(path)
    return Report(data, [Table(str(path), ["", ""], _rows(data))])


def describe_model(spec: ModelSpec) -> dict[str, Any]:
    frozen = {name: getattr(spec, name) for name in ("frame_size", "threshold", "batch", "input_format")}
    return {
        "target": spec.target,
        "precision": spec.precision,
        "head": spec.head,
        **_describe_identity(spec.identity),
        "frozen": frozen if spec.frozen else False,
        "calibrator": describe_calibrator(spec.calibrator) if spec.calibrator else None,
        "regressor": spec.regressor is not None,
    }


def describe_calibrator(calibrator: Calibrator, alone: bool = False) -> dict[str, Any]:
    tables = calibrator.tables
    data: dict[str, Any] = {
        "method": calibrator.method,
        "correct": calibrator.correct,
        "verified": calibrator.identity is not None,
        "temperature": tables.temperature,
        "classes_with_own_curves": len(tables.classes),
        "context": list(tables.context),
        "thresholds": {name: stored.description for name, stored in calibrator.thresholds.items()},
        "reports_drift": calibrator.reference is not None,
        **{name: calibrator.fit[name] for name in ("source", "images", "notes") if name in calibrator.fit},
    }
    if alone:
        data |= (
            _describe_identity(calibrator.identity)
            if calibrator.identity
            else {"classes": calibrator.class_names}
        )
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
    if info.identity and run.logit_counts is not None:
        budget = info.identity.budget
        data["images_that_filled_the_candidates"] = int((run.logit_counts >= budget.candidates).sum())
        data["images_that_filled_the_survivors"] = int(
            (np.bincount(run.survivors.image) >= budget.survivors).sum()
        )
    return data | (_describe_identity(info.identity) if info.identity else {}) | info.notes


def budget_note(run: Run) -> str:
    data = describe_run(run)
    return (
        f"Of {data['images']} images, "
        f"{data['images_that_filled_the_candidates']} filled the candidate budget "
        f"and {data['images_that_filled_the_survivors']} the survivors'."
    )


def collection_report(run: Run, path: PathLike) -> Report:
    written = (
        f"Wrote {path}: {len(run.survivors)} detections, {'no' if run.labels is None else 'with'} labels."
    )
    return Report(describe_run(run), [written, budget_note(run), *run.info.notes.get("messages", [])])


def _describe_onnx(path: PathLike) -> dict[str, Any]:
    from edgecal.runtime.adaptation.regressor import METADATA_KEY, Regressor
    from edgecal.runtime.backends.ort import open_session, session_spec

    session = open_session(path, threads=1, optimise=False)
    if METADATA_KEY in session.get_modelmeta().custom_metadata_map:
        info = Regressor.load(path).info
        fields = ("predicts", "model", "features", "validated", "validation")
        return {"kind": "regressor", **{name: getattr(info, name) for name in fields}}
    spec = session_spec(session, path)
    return {
        "kind": "model",
        "backend": spec.profile.backend,
        **describe_model(spec),
    }


def _describe_identity(identity: Identity) -> dict[str, Any]:
    return {
        "weights": identity.weights[:12],
        "int8_ranges": identity.int8_ranges and identity.int8_ranges[:12],
        "input_size": "x".join(map(str, identity.input_size)),
        "budget": msgspec.structs.asdict(identity.budget),
        "padding_prompts": sum(map(is_padding, identity.vocabulary)),
        "classes": [name for name in identity.vocabulary if not is_padding(name)],
    }


def _rows(data: dict[str, Any], prefix: str = "") -> list[list[str]]:
    rows = []
    for key, value in data.items():
        name = prefix + key.replace("_", " ")
        if isinstance(value, dict) and value:
            rows += _rows(value, f"{name}: ")
        elif isinstance(value, list | tuple | dict):
            more = f" and {len(value) - _MOST_NAMES} more" if len(value) > _MOST_NAMES else ""
            rows.append([name, ", ".join(map(str, list(value)[:_MOST_NAMES])) + more or "none"])
        else:
            rows.append(
                [
                    name,
                    "none"
                    if value is None
                    else "yes"
                    if value is True
                    else "no"
                    if value is False
                    else str(value),
                ]
            )
    return rows
