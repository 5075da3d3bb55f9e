"""On the desktop: data sets, collection, fitting, metrics and reports. Each command is one call here."""

from typing import TYPE_CHECKING

from edgecal.runtime.common.lazy import lazy_exports

if TYPE_CHECKING:
    from edgecal.sdk.commands.augmentation import fit_tta as fit_tta
    from edgecal.sdk.commands.calibration import Calibration as Calibration
    from edgecal.sdk.commands.calibration import calibrate as calibrate
    from edgecal.sdk.commands.carrying import carry as carry
    from edgecal.sdk.commands.collection import collect as collect
    from edgecal.sdk.commands.detection import detect as detect
    from edgecal.sdk.commands.evaluation import evaluate as evaluate
    from edgecal.sdk.commands.exporting import Export as Export
    from edgecal.sdk.commands.exporting import export as export
    from edgecal.sdk.commands.fitting import Fit as Fit
    from edgecal.sdk.commands.fitting import fit as fit
    from edgecal.sdk.commands.handover import hand_over as hand_over
    from edgecal.sdk.commands.rescoring import Rescored as Rescored
    from edgecal.sdk.commands.rescoring import apply as apply
    from edgecal.sdk.datasets import read_dataset as read_dataset
    from edgecal.sdk.demo.pipeline import run_demo as run_demo
    from edgecal.sdk.gpucheck.checking import check_gpu as check_gpu
    from edgecal.sdk.regressor.distributions import compare_logits as compare_logits
    from edgecal.sdk.regressor.domains import derive_domains as derive_domains
    from edgecal.sdk.regressor.prediction import predict_correction as predict_correction
    from edgecal.sdk.regressor.training import fit_regressor as fit_regressor
    from edgecal.sdk.reports.evaluation import Evaluation as Evaluation
    from edgecal.sdk.reviewing.command import review as review
    from edgecal.sdk.reviewing.prelabels import prelabel as prelabel
    from edgecal.sdk.reviewing.questions import Question as Question

_MODULES = {
    "Calibration": "commands.calibration",
    "Evaluation": "reports.evaluation",
    "Export": "commands.exporting",
    "Fit": "commands.fitting",
    "Question": "reviewing.questions",
    "Rescored": "commands.rescoring",
    "apply": "commands.rescoring",
    "calibrate": "commands.calibration",
    "carry": "commands.carrying",
    "check_gpu": "gpucheck.checking",
    "collect": "commands.collection",
    "compare_logits": "regressor.distributions",
    "derive_domains": "regressor.domains",
    "detect": "commands.detection",
    "evaluate": "commands.evaluation",
    "export": "commands.exporting",
    "fit": "commands.fitting",
    "fit_regressor": "regressor.training",
    "fit_tta": "commands.augmentation",
    "hand_over": "commands.handover",
    "predict_correction": "regressor.prediction",
    "prelabel": "reviewing.prelabels",
    "read_dataset": "datasets",
    "review": "reviewing.command",
    "run_demo": "demo.pipeline",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
