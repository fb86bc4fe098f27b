"""Calibration from a model to plans: choose the training set, fit a table, and evaluate it on held-out seeds."""

from collections.abc import Iterable
from functools import cached_property
from itertools import product

import numpy as np
from torch import Tensor

from sigmaserve_models.calibration.refinement import refine_table
from sigmaserve_models.calibration.regression import (
    MIN_TEACHER_STEPS,
    Teacher,
    fit_table,
    get_teacher_sigmas,
    search_sigmas,
)
from sigmaserve_models.calibration.trajectories import ProgressCallback, create_sample_set
from sigmaserve_models.info import Conditioning, ModelInfo
from sigmaserve_models.model import Model, tensor_to_pixels
from sigmaserve_models.sampling.corrections import PATCH_SIDE
from sigmaserve_models.sampling.defaults import get_baseline_params, get_default_guidance
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.plan import Plan, Quality, describe_parameterization
from sigmaserve_models.sampling.samplers import Sampler, SamplerTable
from sigmaserve_models.sampling.schedules import get_supported_schedules
from sigmaserve_models.sampling.step import Network
from sigmaserve_models.utils.errors import SetupError

_Size = tuple[int, int]  # Width and height.

_SPLIT_SIZE = 32  # The number of samples in the training set, and in the validation set.
_MAX_SEARCH_TRIALS = 16
_FIRST_SEED = 2**31  # Far from the seeds that users and benchmarks choose.
_SIDE_FACTORS = (0.75, 1.5)  # The usual sides of a text-to-image model, relative to its default size.
_CORNER_SAMPLE_COUNT = 8  # Validation samples at each corner of that range.
_FAST_TEACHER_STEPS = 13  # Of the plan that generates the training set of corrections.

# Pairs of a training subject and a validation subject.
_SUBJECTS = (
    ("an old sailor", "a red fox"),
    ("fog", "stars"),
    ("a night market in the rain", "two dancers on a dark stage"),
    ("a white teapot on a white table", "a steam train in a yellow desert"),
    ("a glacier", "a lemon"),
    ("", "moss"),
    ("a maze", "ink"),
)
_STYLES = ("{}", "a photo of {}", "{}, pencil sketch", "a bright cartoon of {}", "{}, oil on canvas, moody light")
_GUIDANCE_FACTORS = (1, 0.7, 1.3)  # Of the default scale's distance from neutral guidance.


class Calibrator:
    """Fits plans for one model. The constructor samples the teacher trajectories, which all step counts share.

    Args:
        name: The served name, which is stored in each plan.
        network: The model's network, for host tensors of any batch size and image size.
        on_progress: Called with the number of evaluations just completed.
        max_steps: The largest step count to fit. The teacher takes at least twice as many.
        correction_seed_count: If not 0, plans get corrections that are trained on this many seeds.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        network: Network,
        on_progress: ProgressCallback,
        max_steps: int = 0,
        correction_seed_count: int = 0,
    ) -> None:
        info = model.info
        if info.has_fixed_sampler:
            raise SetupError(f"Cannot calibrate {name}: it is distilled or its settings choose a sampler")
        if correction_seed_count and (info.is_latent or info.width % PATCH_SIDE or info.height % PATCH_SIDE):
            raise SetupError(f"--correction-seeds requires a pixel-space model with even sides, and {name} is not one")
        self._name, self._model, self._network, self._on_progress = name, model, network, on_progress
        self._correction_seed_count = correction_seed_count
        self._size = info.width, info.height
        sigmas = get_teacher_sigmas(info.preconditioner, max(MIN_TEACHER_STEPS, 2 * max_steps))
        self._teacher_table = Sampler("unipc").build_table(sigmas)
        teacher = self._sample_teacher(range(2 * _SPLIT_SIZE), self._size, self._teacher_table)
        self._training, validation = teacher[:_SPLIT_SIZE], teacher[_SPLIT_SIZE:]
        self._validation_sets = {self._size: (validation.samples, self._decode_pixels(validation.states[-1]))}

    def fit_plan(self, steps: int, evaluation_budget: int) -> Plan:
        """Spend up to a quarter of `evaluation_budget` on the search for sigmas, and the rest on refinement.

        Corrections replace the refinement.
        """
        trial_cost = steps * _SPLIT_SIZE
        trial_count = min(_MAX_SEARCH_TRIALS, evaluation_budget // (4 * trial_cost))
        sigmas = search_sigmas(self._training, steps, trial_count)
        if self._correction_seed_count:
            table = fit_table(self._correction_training, sigmas, has_corrections=True).table
        else:
            fit = fit_table(self._training, sigmas)
            table = refine_table(fit, self._training, evaluation_budget - trial_count * trial_cost)
        info, size_range = self._model.info, self._validate_size_range(table)
        scales = [_make_conditioning(index, info).guidance for index in range(len(_GUIDANCE_FACTORS))]
        quality, baseline_quality = self._evaluate_with_baseline(table, self._size)
        return Plan(
            format=2 if size_range or table.corrections else 1,
            model=self._name,
            weights_hash=info.weights_hash,
            parameterization=describe_parameterization(info),
            size=self._size,
            size_range=size_range,
            guidance=(min(scales), max(scales)),
            quality=quality,
            baseline_quality=baseline_quality,
            table=table,
        )

    @cached_property
    def _correction_training(self) -> Teacher:
        """Corrections need many seeds, so their teacher is a plan, at a third of the cost."""
        table = fit_table(self._training, search_sigmas(self._training, _FAST_TEACHER_STEPS, 0)).table
        indices = range(2 * _SPLIT_SIZE, 2 * _SPLIT_SIZE + self._correction_seed_count)
        return self._sample_teacher(indices, self._size, table)

    def _sample_teacher(self, indices: Iterable[int], size: _Size, table: SamplerTable) -> Teacher:
        conditionings = {_FIRST_SEED + index: _make_conditioning(index, self._model.info) for index in indices}
        samples = create_sample_set(self._model, self._network, self._on_progress, conditionings, size)
        teacher = Teacher.sample_trajectories(samples, table)
        if not teacher.states.isfinite().all():
            raise SetupError(f"{self._name} produced NaN or infinity; calibrate it with --precision fp32")
        return teacher

    def _validate_size_range(self, table: SamplerTable) -> tuple[_Size, _Size] | None:
        """Return the usual sizes of a text-to-image model, if `table` beats the baseline at all four corners."""
        info = self._model.info
        if not (info.prompt_limits and info.resizable):
            return None
        widths, heights = (
            [min(round(factor * side / info.stride), limit // info.stride) * info.stride for factor in _SIDE_FACTORS]
            for side, limit in zip(self._size, info.max_size, strict=True)
        )
        results = (self._evaluate_with_baseline(table, size) for size in product(widths, heights))
        is_valid = all(quality.outperforms(baseline) for quality, baseline in results)
        return ((widths[0], heights[0]), (widths[1], heights[1])) if is_valid else None

    def _evaluate_with_baseline(self, table: SamplerTable, size: _Size) -> tuple[Quality, Quality]:
        """Return the quality of `table` and of the best baseline, on held-out seeds."""
        if size not in self._validation_sets:
            indices = range(_SPLIT_SIZE, _SPLIT_SIZE + _CORNER_SAMPLE_COUNT)
            teacher = self._sample_teacher(indices, size, self._teacher_table)
            self._validation_sets[size] = teacher.samples, self._decode_pixels(teacher.states[-1])
        samples, converged_pixels = self._validation_sets[size]

        def evaluate_table(table: SamplerTable) -> Quality:
            pixels = self._decode_pixels(samples.sample_trajectory(table).output)
            return Quality(*(round(value, 3) for value in Quality.measure(pixels, converged_pixels)))

        baselines = _build_baseline_tables(self._model.info, len(table.steps), size)
        return evaluate_table(table), min(map(evaluate_table, baselines))

    def _decode_pixels(self, states: Tensor) -> np.ndarray:
        return np.concatenate([tensor_to_pixels(self._model.decode(state[None])).cpu().numpy() for state in states])


def _make_conditioning(index: int, info: ModelInfo) -> Conditioning:
    """Subjects, styles and guidance factors cycle with coprime periods, so no combination repeats."""
    default_guidance, neutral = get_default_guidance(info), info.neutral_guidance
    guidance = round(neutral + (default_guidance - neutral) * _GUIDANCE_FACTORS[index % len(_GUIDANCE_FACTORS)], 3)
    subject = _SUBJECTS[index % len(_SUBJECTS)][index // _SPLIT_SIZE % 2]
    prompt = _STYLES[index % len(_STYLES)].format(subject) if info.prompt_limits else ""
    class_label = index * 7919 % len(info.labels) if info.labels else None  # A prime stride spreads the classes.
    do_cfg = info.guidance_mode == "cfg" and default_guidance != neutral
    return Conditioning(prompt, "", class_label, guidance, do_cfg)


def _build_baseline_tables(info: ModelInfo, steps: int, size: _Size) -> set[SamplerTable]:
    """Return the tables of `auto` without a plan, and of UniPC, the highest-order sampler, on the native schedule."""
    preconditioner = info.get_preconditioner(*size, steps)
    unipc = SamplingParams(sampler="unipc", schedule=get_supported_schedules(preconditioner)[0], steps=steps)
    return {params.build_table(preconditioner) for params in (get_baseline_params(info, steps), unipc)}
