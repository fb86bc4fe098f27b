"""FLUX.2 klein 4B with one reference image, on random weights, against the tuned peer.

The transformer and the VAE have their full width. `--blocks 5 20 --side 1024` is the published size. The text encoder
is narrow on both sides, since at a reduced size it would dominate. No prompt or reference repeats, so no cache helps.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.load_generator import run_load
from benchmarks.peers import TunedPipeline
from benchmarks.report import print_table
from benchmarks.weights import make_klein_4b
from sigmaserve.runners.factory import resolve_devices
from sigmaserve.runners.torch_runner import DTYPES
from testing.images import image_to_base64, make_smooth_image
from testing.server import Server

STEPS = 4
_NARROW_ENCODER = {"intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}


def measure_server(url: str, side: int, index: int, steps: int) -> float:
    reference = image_to_base64(make_smooth_image(side, side, seed=index))
    request = {"prompt": f"edit {index}", "reference_images": [reference], "steps": steps, "seed": 0}
    return run_load(url, [request], 1).seconds


def measure_peer(peer: TunedPipeline, side: int, index: int, steps: int) -> float:
    reference = make_smooth_image(side, side, seed=index)
    return peer.measure_call_seconds(
        prompt=f"edit {index}", image=reference, num_inference_steps=steps, guidance_scale=1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", type=int, default=256, help="of the reference and of the output")
    parser.add_argument("--blocks", type=int, nargs=2, default=[1, 2], help="double-stream and single-stream")
    parser.add_argument("--heads", type=int, default=24, help="of 128 channels each")
    parser.add_argument("--images", type=int, default=2)
    options = parser.parse_args()
    device, side, indices = resolve_devices((options.device,))[0], options.side, range(1, 1 + options.images)

    # The sides run sequentially, because they may not fit in memory together.
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        torch.manual_seed(0)
        pipeline = make_klein_4b(options.heads, options.blocks, vocab_size=259, **_NARROW_ENCODER)
        pipeline.to(torch.bfloat16).save_pretrained(root / "klein")
        del pipeline
        (root / "models.toml").write_text(
            f'[klein]\nsource = "klein"\ndefaults = {{width = {side}, height = {side}}}\n'
        )
        with Server("--settings", root / "models.toml", "--device", device, "--cache-dir", root) as server:
            precision = server.wait_until_ready(timeout=3600).client.get("/models").json()["models"][0]["precision"]
            measure_server(server.url, side, 0, steps=1)  # Warm-up.
            seconds = statistics.median(measure_server(server.url, side, index, STEPS) for index in indices)
        print(f"sigmaserve: {seconds:.4g} s per image", flush=True)
        peer = TunedPipeline(str(root / "klein"), device, DTYPES[precision])
        peer.compile_vae_encoder(device)
        for _ in range(1 if device == "cpu" else 3):  # Triggers compilation and, on CUDA, graph capture.
            measure_peer(peer, side, 0, steps=1)
        peer_seconds = statistics.median(measure_peer(peer, side, index, STEPS) for index in indices)

    blocks = "{} + {} blocks".format(*options.blocks)
    print(f"\nFLUX.2 klein, width {128 * options.heads}, {blocks}, {side}×{side}, {STEPS} steps, {device}, {precision}")
    rows = [
        ["sigmaserve", f"{seconds:.4g}", "1.00×"],
        ["Tuned peer", f"{peer_seconds:.4g}", f"{peer_seconds / seconds:.2f}×"],
    ]
    print_table(["", "Seconds per image", "Ratio"], rows)


if __name__ == "__main__":
    main()
