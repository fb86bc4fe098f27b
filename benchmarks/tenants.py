"""The latency of one tenant's request to the default model, alone and during another tenant's flood."""

import argparse
import asyncio
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.load_generator import create_session, send_request
from benchmarks.report import print_table
from sigmaserve.config import DEFAULT_MODEL
from testing.server import API_KEY, Server, wait_until
from testing.tiny_pipelines import save_tiny_unet

MAX_SLOWDOWN = 3
# The fields that the flood's clients send in turn.
FLOODS = {
    "Many small requests": [{"sampler": "ddim", "steps": 2}],
    "Large requests": [{"sampler": "ddim", "steps": 100, "n": 8}],
    "Another size": [{"sampler": "ddim", "steps": 20, "width": 16, "height": 16}],
    "Another model": [{"model": "other", "sampler": "ddim", "steps": 200}],
    "Both models": [{"sampler": "ddim", "steps": 20}, {"model": "other", "sampler": "ddim", "steps": 200}],
}


async def run_flood_client(session: aiohttp.ClientSession, fields: dict) -> None:
    while True:
        response = await send_request(session, fields)
        assert response.status in (200, 429), response
        if response.status == 429:
            await asyncio.sleep(1)


async def measure_latencies(url: str, flood: list[dict], client_count: int, round_count: int) -> list[float]:
    """Return the seconds of `round_count` default requests, while `client_count` clients send `flood`."""
    async with create_session(url) as session, create_session(url) as flood_session:
        session.headers["Authorization"] = f"Bearer {API_KEY}"
        flood_session.headers["Authorization"] = "Bearer flood-key"
        requests = itertools.islice(itertools.cycle(flood), client_count)
        tasks = [asyncio.create_task(run_flood_client(flood_session, fields)) for fields in requests]
        responses = [await send_request(session, {}) for _ in range(1 + round_count)][1:]  # The queue fills meanwhile.
        assert all(response.status == 200 for response in responses), responses
        assert all(task.cancel() for task in tasks), "A client of the flood has failed"
        await asyncio.gather(*tasks, return_exceptions=True)
    return [response.seconds for response in responses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    rows, slowdowns = [], []
    with tempfile.TemporaryDirectory() as directory:
        keys_path, other_model = Path(directory, "keys.toml"), Path(directory, "other")
        keys_path.write_text('[flood]\nkey = "flood-key"')
        save_tiny_unet(other_model)
        arguments = options.model, other_model, "--device", options.device, "--api-keys", keys_path
        with Server(*arguments, api_key=API_KEY) as server:
            server.wait_until_ready(timeout=300)
            for name, flood in FLOODS.items():
                server.generate(**flood[0] | {"steps": 60, "n": 16}).raise_for_status()  # Compiles its batch sizes.
                wait_until(server.is_idle)
                alone = statistics.median(uvloop.run(measure_latencies(server.url, [], 0, options.rounds)))
                latencies = uvloop.run(measure_latencies(server.url, flood, options.clients, options.rounds))
                slowdowns.append(max(latencies) / alone)
                ratios = (f"{ratio:.2f}×" for ratio in (statistics.median(latencies) / alone, slowdowns[-1]))
                rows.append((name, f"{alone * 1e3:.0f}", *ratios))
    print_table((f"Flood of {options.clients} clients", "Alone, ms", "Slowdown, median", "Slowdown, maximum"), rows)
    sys.exit(0 if max(slowdowns) <= MAX_SLOWDOWN else f"A request was slowed by more than {MAX_SLOWDOWN}×")


if __name__ == "__main__":
    main()
