"""Writes the figures in docs/images: those named on the command line, or all of them."""

import io
import shutil
import sys

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from sigmaserve_models.loader.scheduler_config import read_preconditioner
from sigmaserve_models.sampling.schedules import COMFYUI_SCHEDULES, SCHEDULE_OPTIONS, TIMESTEP_SCHEDULES, Schedule
from testing.images import image_to_base64
from testing.server import ROOT, Server, get_pixels

OUTPUT_DIRECTORY = ROOT / "docs/images"


def save_grid(images: np.ndarray, column_count: int, scale: int, name: str) -> None:
    """Tile uint8 images [N, height, width, 3] and upscale them by `scale`."""
    offsets = range(0, len(images), column_count)
    grid = Image.fromarray(np.concatenate([np.hstack(images[offset : offset + column_count]) for offset in offsets]))
    upscaled = grid.resize((grid.width * scale, grid.height * scale), Image.Resampling.NEAREST)
    upscaled.save(OUTPUT_DIRECTORY / name, optimize=True)


def save_plot(figure: Figure, name: str) -> None:
    figure.savefig(file := io.BytesIO(), dpi=90)
    Image.open(file).convert("RGB").quantize(64).save(OUTPUT_DIRECTORY / name, optimize=True)


def plot_schedules(steps: int = 12) -> None:
    preconditioner = read_preconditioner({"_class_name": "DDPMScheduler"})
    figure = Figure(figsize=(10, 4), layout="constrained")
    sigma_axes, timestep_axes, comfyui_axes = figure.subplots(1, 3, sharey=True)
    for name in SCHEDULE_OPTIONS:
        axes = (
            timestep_axes if name in TIMESTEP_SCHEDULES else comfyui_axes if name in COMFYUI_SCHEDULES else sigma_axes
        )
        sigmas = Schedule.for_model(name, preconditioner).get_sigmas(steps, preconditioner)[:-1]
        axes.semilogy(range(1, len(sigmas) + 1), sigmas, marker="o", markersize=4, label=name)
    sigma_axes.set(title="Spaced in σ", ylabel="σ")
    timestep_axes.set(title="Spaced in timesteps")
    comfyui_axes.set(title="ComfyUI's")
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        axes.legend()
    save_plot(figure, "sigmas.png")


def generate_editing_row(server: Server, image: np.ndarray) -> np.ndarray:
    """Return `image`, img2img at three strengths, `image` with its mask, and three inpaintings."""
    mask = np.zeros(image.shape[:2], np.uint8)
    mask[8:24, 16:] = 255
    request = {"image": image_to_base64(Image.fromarray(image)), "seed": int(image.sum())}
    futures = [server.submit(**request, strength=strength) for strength in (0.3, 0.45, 0.6)]
    inpainted = get_pixels(server.generate(**request, mask=image_to_base64(Image.fromarray(mask)), n=3))
    masked = np.maximum(image, mask[..., None])
    return np.stack([image, *(get_pixels(future.result())[0] for future in futures), masked, *inpainted])


def save_sample_figures(server: Server) -> None:
    images = get_pixels(server.generate(n=64, seed=0))
    save_grid(images, 16, 2, "grid.png")
    rows = [generate_editing_row(server, image) for image in images[[0, 7, 19, 26, 50]]]
    save_grid(np.concatenate(rows), 8, 3, "editing.png")


def save_blend_figure(server: Server) -> None:
    seed_pairs = (7, 19), (26, 50), (0, 12)
    requests = [
        {"seed": seed, "blend_seed": blend_seed, "blend": index / 10}
        for seed, blend_seed in seed_pairs
        for index in range(11)
    ]
    save_grid(np.concatenate([get_pixels(server.generate(**fields)) for fields in requests]), 11, 2, "blends.png")


def save_step_count_figure(server: Server) -> None:
    """One row for each step count: four seeds at η = 0, a gap, and the same seeds at η = 1."""

    def generate_row(steps: int) -> np.ndarray:
        request = {"seed": 16, "n": 4, "steps": steps, "schedule": "quadratic"}
        deterministic, stochastic = (get_pixels(server.generate(**request, eta=eta)) for eta in (0, 1))
        return np.concatenate([deterministic, np.full_like(deterministic[:1], 255), stochastic])

    save_grid(np.concatenate([generate_row(steps) for steps in (10, 20, 50, 100)]), 9, 2, "steps.png")


def save_playground_screenshot(server: Server) -> None:
    from playwright.sync_api import sync_playwright  # Deferred, so that the other figures do not require it.

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": 1240, "height": 800})
        page.goto(server.url)
        page.fill("#field-seed", "19")
        page.select_option("#field-sampler", "ddim")
        page.select_option("#field-schedule", "karras")
        page.get_by_label("Compare").check()
        page.get_by_role("button", name="Run comparison").click()
        page.get_by_text("Compared at seed").wait_for(timeout=300_000)
        page.screenshot(path=OUTPUT_DIRECTORY / "playground.png")


def main() -> None:
    writers = {
        "grid": save_sample_figures,
        "blends": save_blend_figure,
        "steps": save_step_count_figure,
        "playground": save_playground_screenshot,
    }
    plot_schedules()
    with Server() as server:
        for name in sys.argv[1:] or writers:
            writers[name](server.wait_until_ready())


if __name__ == "__main__":
    main()
