"""`sigmaserve evaluate`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from sigmaserve.cli import options

DEFAULT_FEATURE_MODEL = "facebook/dinov2-small"
FeaturesOption = Annotated[str, typer.Option(help="The Hub id or directory of a vision model.", metavar="MODEL")]
ResolutionOption = Annotated[
    int | None, typer.Option(help="The feature model's input size.", min=16, max=1024, show_default="its own")
]


def evaluate(
    images: Annotated[Path, typer.Argument(help="A directory of images, or an .npz file.")],
    reference: Annotated[Path, typer.Option(help="The real images, likewise. Their features are cached.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    features: FeaturesOption = DEFAULT_FEATURE_MODEL,
    resolution: ResolutionOption = None,
    device: options.DeviceOption = "auto",
    cache_dir: options.CacheDirOption = None,
) -> None:
    """Compare images with a reference: Fréchet distance, KID, precision and recall. This is not Inception FID."""
    from sigmaserve.research.evaluator import EvaluationConfig, Evaluator, open_images

    with options.exit_on_setup_error():
        compute = options.get_compute_config(device, "fp32", False, cache_dir)
        image_set = open_images(images)
        evaluator = Evaluator(EvaluationConfig(reference, features, resolution, compute.devices, compute.cache_dir))
        scores, extractor = evaluator.compute_scores(image_set), evaluator.extractor
    counts = {"image_count": image_set.count, "reference_count": evaluator.reference.count}
    if scores.fd is None:
        message = "The Fréchet distance needs more than %d images in each set, but one has %d"
        logging.getLogger(__name__).warning(message, extractor.dimension, min(counts.values()))
    if as_json:
        print(json.dumps(scores._asdict() | {"features": extractor.name, "resolution": extractor.resolution} | counts))
        return
    print("{image_count:,} images against {reference_count:,}".format(**counts))
    print(f"Features          {extractor.describe()}. This is not Inception FID.")
    print(f"Fréchet distance  {'too few images' if scores.fd is None else format(scores.fd, '.2f')}")
    print(f"KID               {scores.kid:.4f} ± {scores.kid_stderr:.4f}")
    print(f"Precision         {scores.precision:.3f}\nRecall            {scores.recall:.3f}")
