"""The Prometheus metrics. No label value comes from a request, so the cardinality is bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

_LATENCY_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass
class TenantCollector:
    """The series of one tenant. The others would reveal other tenants' names, models and traffic."""

    registry: CollectorRegistry
    tenant_name: str

    def collect(self) -> Iterator[Metric]:
        for metric in self.registry.collect():
            metric.samples = [sample for sample in metric.samples if sample.labels.get("tenant") == self.tenant_name]
            if metric.samples:
                yield metric


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        add_counter = partial(Counter, namespace="sigmaserve", registry=self.registry)
        add_gauge = partial(Gauge, namespace="sigmaserve", registry=self.registry)
        add_histogram = partial(Histogram, namespace="sigmaserve", registry=self.registry, buckets=_LATENCY_BUCKETS)
        self.requests = add_counter("requests", "Completed HTTP requests.", ["route", "status"])
        self.images = add_counter("images", "Generated images.", ["model"])
        self.tenant_requests = add_counter("tenant_requests", "Completed HTTP requests.", ["tenant", "status"])
        self.tenant_images = add_counter("tenant_images", "Generated images.", ["tenant", "model"])
        self.api_keys_valid = add_gauge("api_keys_valid", "0 while the last edit of --api-keys is invalid, else 1.")
        self.evaluations = add_counter("evaluations", "Denoiser evaluations (NFE), summed over images.")
        self.restarts = add_counter("worker_restarts", "Worker restarts after a crash or a hang.", ["worker"])
        self.model_loads = add_counter("model_loads", "Model loads, by result: success or failure.", ["result"])
        self.model_unloads = add_counter("model_unloads", "Model unloads, by cause: request or memory.", ["cause"])
        self.models = add_gauge("models", "Known models, by state.", ["state"])
        self.queue_depth = add_gauge("queue_depth", "Unfinished images beyond one full batch per worker.")
        self.waiting_work = add_gauge("waiting_work_seconds", "Estimated device time of all unfinished images.")
        self.jobs = add_counter("jobs", "Jobs that this replica ended.", ["tenant", "status"])
        self.waiting_jobs = add_gauge("waiting_jobs", "Unclaimed jobs in the store. All replicas report the same.")
        self.workers_ready = add_gauge("workers_ready", "Healthy workers.")
        self.memory = add_gauge("device_memory_bytes", "Reserved VRAM on a GPU; RSS on a CPU.", ["worker"])
        self.reserved_memory = add_gauge("reserved_memory_bytes", "Memory counted for uploads and open requests.")
        self.queue_seconds = add_histogram("queue_seconds", "Time from queueing to first step.")
        self.compute_seconds = add_histogram("compute_seconds", "Time from first step to end.")
        self.model_load_seconds = add_histogram("model_load_seconds", "Time to load a model while the server runs.")
        self.batch_size = add_histogram("batch_size", "Images per engine step.", buckets=_BATCH_BUCKETS)
