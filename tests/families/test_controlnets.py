"""Each kind of ControlNet against its diffusers pipeline, at a size that is not square."""

import pytest

from testing.engines import get_max_rmse
from testing.images import image_to_bytes, make_smooth_image
from tests.support.controlnets import SIZE, Control

MAX_RMSE = 0.5
MIN_CONTROL_RMSE = 4 * MAX_RMSE  # A negative control must differ by more than this.

# With four steps, [0.2, 0.8] keeps the two in the middle.
CASES = {
    "sd": ("stable_diffusion", [Control("canny", scale=0.8)]),
    "sd-three": (
        "stable_diffusion",
        [Control("canny", 0, 0.6, end=0.5), Control("depth", 1, 1.2, 0.2, 0.8), Control("canny", 2, 0.4, start=0.75)],
    ),
    "sd-shuffle": ("stable_diffusion", [Control("shuffle")]),
    "sd-bgr": ("stable_diffusion", [Control("bgr")]),
    "sdxl": ("sdxl", [Control("canny", 0, 0.7), Control("small", 1)]),
    "sdxl-union": ("sdxl", [Control("union", scale=0.8, mode=3)]),
    "sdxl-union-twice": ("sdxl", [Control("union", 0, 0.8, mode=0), Control("union", 1, 0.5, end=0.5, mode=5)]),
    "flux": ("flux", [Control("shallow", scale=0.8, end=0.8)]),
    "flux-union": ("flux", [Control("flux_union", scale=0.8, mode=2)]),
    "flux-union-twice": ("flux", [Control("flux_union", 0, 0.8, mode=0), Control("flux_union", 1, 0.4, mode=3)]),
    "schnell-hint": ("schnell_stride_8", [Control("hint")]),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_diffusers(get_controlnet_case, name):
    family, controls = CASES[name]
    case, (first, *others) = get_controlnet_case(family), controls
    expected = case.generate_reference(controls)
    assert get_max_rmse(case.generate(controls), expected) <= MAX_RMSE

    mistakes = {"scale": [first._replace(scale=first.scale / 3), *others]}
    if others:
        mistakes["order"] = [each._replace(image_seed=controls[-1 - i].image_seed) for i, each in enumerate(controls)]
    else:
        mistakes["image"] = [first._replace(image_seed=5)]
    if first.mode is not None:
        mistakes["mode"] = [first._replace(mode=1), *others]
    if first.end < 1:
        mistakes["end"] = [first._replace(end=first.end - 0.25), *others]
    for mistake, wrong_controls in mistakes.items():
        assert get_max_rmse(case.generate(wrong_controls), expected) > MIN_CONTROL_RMSE, mistake


def test_img2img_applies_the_range_to_the_remaining_steps(get_controlnet_case):
    case, image = get_controlnet_case("stable_diffusion"), make_smooth_image(**SIZE, seed=9)
    controls, fields = [Control("canny", end=0.7)], {"image": image_to_bytes(image), "strength": 0.75}
    expected = case.generate_reference(controls, "Img2Img", image=image, strength=0.75)
    assert get_max_rmse(case.generate(controls, **fields), expected) <= MAX_RMSE
    assert get_max_rmse(case.generate([Control("canny", end=0.5)], **fields), expected) > MIN_CONTROL_RMSE
