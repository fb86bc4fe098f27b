"""`sigmaserve calibrate`, followed by `sigmaserve serve` with the same plan directory."""

import subprocess

import numpy as np

from sigmaserve_models.sampling.plan import Quality
from testing.server import SIGMASERVE, Server, get_pixels
from testing.tiny_pipelines import make_stable_diffusion, save_pipeline

HELD_OUT_PROMPTS = [
    f"{subject}{style}"
    for subject in ("a heron in fog", "tulips", "a lighthouse at dawn", "two cats asleep on a sofa")
    for style in ("", ", watercolour", ", seen from far above at night")
]


def test_server_uses_plan_calibrated_for_guided_latent_model(tmp_path):
    save_pipeline(make_stable_diffusion, tmp_path / "sd")
    options = [tmp_path / "sd", "--plan-dir", tmp_path / "plans", "--device", "cpu", "--precision", "fp32"]
    command = [SIGMASERVE, "calibrate", *options, "--steps", "3", "--effort", "1200"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "3 steps on held-out seeds" in result.stdout, result.stderr
    with Server(*options) as server:
        (model_card,) = server.wait_until_ready().client.get("/models").json()["models"]
        (plan,) = model_card["plans"]
        request = {"prompt": "a heron in fog", "seed": 0, "steps": 3}
        assert server.generate(**request).json()["parameters"]["plan"] == plan["id"]

        def generate_images(steps=3, **fields):
            futures = [server.submit(prompt=text, seed=len(text), steps=steps, **fields) for text in HELD_OUT_PROMPTS]
            return np.concatenate([get_pixels(future.result()) for future in futures])

        side = plan["size"][0]
        assert plan["size_range"] == [[side * 3 // 4] * 2, [side * 3 // 2] * 2]
        converged_fields = {"steps": 60, "sampler": "unipc", "schedule": "exponential"}
        converged = generate_images(**converged_fields)
        baseline_error = Quality.measure(generate_images(sampler="dpmpp_2m"), converged).error
        assert Quality.measure(generate_images(), converged).error < baseline_error
        width = side * 5 // 4  # Calibration does not run this size.
        images, converged = (generate_images(width=width, **each) for each in ({"plan": plan["id"]}, converged_fields))
        assert Quality.measure(images, converged).error < 1.1 * plan["error"]
        assert plan["guidance"] == [5.55, 9.45]
        assert "plan" not in server.generate(**request, guidance=12).json()["parameters"]
