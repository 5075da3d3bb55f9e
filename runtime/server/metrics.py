"""The server's figures for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from edgecal.runtime.detector import Detector

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class Metrics:
    def __init__(self, detector: Detector, queue_length: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("edgecal_requests", "Requests by HTTP status.", ["status"], registry=registry)
        self.reloads = Counter(
            "edgecal_calibrator_reloads", "Reloads by outcome.", ["outcome"], registry=registry
        )
        self.truncated = Counter(
            "edgecal_truncated_frames",
            "Frames with more objects than the model can return.",
            registry=registry,
        )
        self.latency = Histogram(
            "edgecal_request_seconds", "Of /detect.", buckets=_LATENCY_BUCKETS, registry=registry
        )
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "queue": ("Images that wait for detection or are in it.", queue_length),
            "drift_alarm": ("1 while any source's frames have drifted.", lambda: detector.drift().alarm),
            "drift_distance": (
                "From the calibration frames.",
                lambda: detector.drift().distance or float("nan"),
            ),
            "adapting": ("1 while the regressor changes the scores.", lambda: detector.adaptation.active),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"edgecal_{name}", text, registry=registry).set_function(read)
