"""Workloads that nothing was tuned for, against the tuned peer on the same work."""

import time
from functools import partial
from typing import NamedTuple

from benchmarks.load_generator import run_load
from benchmarks.peers import TunedPeer
from benchmarks.report import measure_medians, print_table
from testing.images import image_to_base64, make_smooth_image


class Workload(NamedTuple):
    title: str
    requests: list[dict]
    client_count: int = 1
    # The peer always runs UniPC. Against `{}`, it runs the steps that it needs for standard quality.
    peer_steps: int = TunedPeer.EVALUATIONS
    size: tuple[int, int] | None = None
    round_count: int = 3


def make_workloads() -> list[Workload]:
    image = image_to_base64(make_smooth_image(1200, 1200))
    img2img = {"image": image, "width": 32, "sampler": "unipc", "steps": 20, "strength": 0.5}
    return [
        Workload("1 image", [{}], round_count=9),
        Workload("64 images in one request", [{"n": 64}]),
        Workload("256 clients", [{}] * 256, client_count=256, round_count=1),
        Workload("4 steps, 1 image", [{"sampler": "unipc", "steps": 4}], peer_steps=4, round_count=9),
        Workload("4 steps, 64 images", [{"sampler": "unipc", "steps": 4, "n": 64}], peer_steps=4),
        Workload("1,000 steps, 1 image", [{"sampler": "unipc", "steps": 1000}], peer_steps=1000, round_count=1),
        Workload("16 images of 56×24, 10 steps", [{"width": 56, "height": 24, "n": 16, "steps": 10}], size=(56, 24)),
        Workload("16 img2img requests with a 1,200 px image, 10 steps", [img2img] * 16, client_count=16),
        Workload("Two models, 32 clients", [{"model": "a"}, {"model": "b"}] * 16, client_count=32),
    ]


def print_breadth_table(url: str, peer: TunedPeer) -> None:
    """The server at `url` must serve the default model twice, as `a` and `b`."""

    def time_server(workload: Workload) -> float:
        return run_load(url, workload.requests, workload.client_count).seconds

    def time_peer(workload: Workload) -> float:
        image_count = sum(request.get("n", 1) for request in workload.requests)
        start = time.perf_counter()
        peer.generate_images(range(image_count), workload.peer_steps, workload.size)
        return time.perf_counter() - start

    def measure_row(workload: Workload) -> tuple[str, ...]:
        time_peer(workload._replace(peer_steps=1))  # Both sides compile a new shape before they are timed.
        if workload.size:
            time_server(workload)
        measurements = {"server": partial(time_server, workload), "peer": partial(time_peer, workload)}
        server_seconds, peer_seconds = measure_medians(measurements, workload.round_count).values()
        return workload.title, f"{server_seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / server_seconds:.2f}×"

    print_table(("Workload", "sigmaserve, s", "Tuned peer, s", "Ratio"), [*map(measure_row, make_workloads())])
