"""Error and detail against NFE, for the bundled plans and the baseline samplers. Also writes their figures."""

import argparse

import numpy as np
from matplotlib.figure import Figure

from benchmarks.figures import save_grid, save_plot
from benchmarks.load_generator import run_load
from benchmarks.quality import TableSampler, get_converged_images
from benchmarks.report import print_table
from sigmaserve.config import DEFAULT_MODEL
from sigmaserve_models.sampling.defaults import get_baseline_params
from sigmaserve_models.sampling.params import SamplingParams
from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, Quality, find_plans
from testing.server import Server, decode_images

# Held-out seeds. The output filter's form was selected on seeds below 200, the defaults on seeds from 1,000, and
# plans are fitted on seeds from 2³¹.
SEEDS = range(200, 248)
# Euler is omitted because it equals DDIM, and stochastic samplers because they do not converge to the ODE's solution.
BASELINES = [
    ("unipc", "trailing"),
    ("unipc", "karras"),
    ("dpmpp_2m", "trailing"),
    ("ddim", "trailing"),
    ("heun", "exponential"),
]

QualityByNfe = dict[int, Quality]


def plot_errors(columns: dict[str, QualityByNfe]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, column in columns.items():
        axes.semilogy(list(column), [quality.error for quality in column.values()], marker="o", label=name)
    axes.axhline(6.4, color="grey", linestyle=":", label="standard quality")
    axes.set(xlabel="evaluations (NFE)", ylabel="RMSE in 8-bit units", xticks=sorted(set().union(*columns.values())))
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    save_plot(figure, "error.png")


def print_quality_table(sampler: TableSampler, nfes: list[int], converged: np.ndarray) -> None:
    info = sampler.info
    bundled_plans = find_plans([BUNDLED_PLAN_DIRECTORY], {DEFAULT_MODEL: info})[DEFAULT_MODEL]
    plans = {plan.steps: plan for plan in reversed(bundled_plans)}  # The best of each step count.
    default_nfe = min(steps for steps, plan in plans.items() if plan.quality.meets_quality_threshold)
    plan_images = {nfe: sampler.generate_images(plans[nfe].table, SEEDS) for nfe in sorted({default_nfe, *nfes})}
    save_grid([*plan_images[default_nfe][:12], *converged[:12]], 12, 3, "plan.png")

    def measure_quality(params: SamplingParams) -> Quality:
        return Quality.measure(sampler.generate_images(params.build_table(info.preconditioner), SEEDS), converged)

    def measure_baseline(name: str, schedule: str, nfe: int) -> Quality:
        steps = nfe // 2 + 1 if name == "heun" else nfe  # Heun's NFE is odd, so it gets one extra evaluation.
        return measure_quality(SamplingParams(sampler=name, schedule=schedule, steps=steps))

    columns = {
        "plan": {nfe: Quality.measure(images, converged) for nfe, images in plan_images.items()},
        "auto with no plan": {nfe: measure_quality(get_baseline_params(info, nfe)) for nfe in nfes},
        **{", ".join(baseline): {nfe: measure_baseline(*baseline, nfe) for nfe in nfes} for baseline in BASELINES},
    }
    plot_errors(columns)

    def format_cell(column: QualityByNfe, nfe: int) -> str:
        return "{:.1f} / {:.2f}".format(*column[nfe]) if nfe in column else ""

    rows = ([nfe, *(format_cell(column, nfe) for column in columns.values())] for nfe in plan_images)
    print_table(["Evaluations", *columns], rows)


def print_precision_table(sampler: TableSampler) -> None:
    fp32_sampler, rows = TableSampler(DEFAULT_MODEL, "fp32"), []
    for name, schedule in (("ddim", "trailing"), ("unipc", "karras"), ("ddpm", "trailing")):
        table = SamplingParams(sampler=name, schedule=schedule, steps=20).build_table(sampler.info.preconditioner)
        images, fp32_images = (each.generate_images(table, SEEDS[:16]) for each in (sampler, fp32_sampler))
        rows.append((f"{name}, {schedule}, 20 steps", f"{Quality.measure(images, fp32_images).error:.1f}"))
    print_table(["Sampler", "Error of the default precision against fp32"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 6, 10, 20])
    options = parser.parse_args()
    converged = get_converged_images(DEFAULT_MODEL, SEEDS)
    sampler = TableSampler(DEFAULT_MODEL)
    print_quality_table(sampler, options.steps, converged)
    print_precision_table(sampler)

    with Server() as server:
        requests = [{"seed": seed} for seed in SEEDS]
        responses = run_load(server.wait_until_ready().url, requests, client_count=24).responses
    quality = Quality.measure(np.concatenate([decode_images(response.body) for response in responses]), converged)
    print(f"\n`{{}}` through HTTP, on {len(converged)} seeds: error {quality.error:.2f}, detail {quality.detail:.2f}")


if __name__ == "__main__":
    main()
