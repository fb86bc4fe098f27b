"""Reference images for measuring quality: the converged solution of the probability-flow ODE for each seed."""

from collections.abc import Callable
from functools import cache

import numpy as np

from sigmaserve.config import ComputeConfig
from sigmaserve.protocol import EngineRequest
from sigmaserve.runners.factory import resolve_devices
from sigmaserve_models.info import ImageInputs
from sigmaserve_models.loader.load import load_model
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.samplers import SamplerTable
from testing.engines import create_engine, run_to_completion

_CONVERGED_PARAMS = SamplingParams(sampler="unipc", schedule="karras", steps=120)
_SEEDS_PER_CACHE_FILE = 24


class TableSampler:
    """Runs sampler tables on one model in an in-process engine, with no HTTP or validation."""

    def __init__(self, source: str, precision: str = "auto") -> None:
        model = load_model(source)
        self.info = model.info
        self._engine = create_engine(model, resolve_devices(("auto",))[0], precision=precision)

    def generate_images(self, table: SamplerTable, seeds: range) -> np.ndarray:
        """Return uint8 [len(seeds), height, width, channels]."""
        image_inputs = ImageInputs(self.info.width, self.info.height)
        for seed in seeds:
            self._engine.add_request(EngineRequest(str(seed), "model", table, seed, image_inputs))
        results = run_to_completion(self._engine)
        for result in results.values():
            assert isinstance(result, np.ndarray), result
        return np.concatenate([results[str(seed)] for seed in seeds])


def load_or_compute(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array cached on disk under `name`. On a cache miss, call `compute` and store its result."""
    path = ComputeConfig().cache_dir / "benchmarks" / f"{name}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute())
    return np.load(path)


def get_converged_images(source: str, seeds: range) -> np.ndarray:
    """Return each seed's image after 120 steps of UniPC, a third-order solver, in fp32."""
    info = load_model(source).info
    table = _CONVERGED_PARAMS.build_table(info.preconditioner)
    get_sampler = cache(lambda: TableSampler(source, "fp32"))

    def get_chunk(chunk: range) -> np.ndarray:
        name = f"converged-{info.weights_hash[:16]}-{chunk.start}-{chunk.stop}"
        return load_or_compute(name, lambda: get_sampler().generate_images(table, chunk))

    offsets = range(0, len(seeds), _SEEDS_PER_CACHE_FILE)
    return np.concatenate([get_chunk(seeds[offset : offset + _SEEDS_PER_CACHE_FILE]) for offset in offsets])
