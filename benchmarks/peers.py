"""The peers that sigmaserve is compared with: diffusers as it is usually deployed (plain), and optimized (tuned)."""

import base64
import contextlib
import io
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from sigmaserve_models.model import sample_initial_noise, tensor_to_pixels

# By layer name. Freezing would make any tensor that a module holds a constant, so switching would have no effect.
_ACTIVE_FACTORS: dict[str, list[torch.Tensor]] = {}


@contextlib.contextmanager
def start_plain_peer(directory: str, device: str) -> Iterator[str]:
    """Serve an fp32 pipeline behind FastAPI in a subprocess, one request at a time, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "benchmarks.peers", directory, device, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    # Only the subprocess holds the socket now, so if it crashes, requests fail instead of waiting in the backlog.
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def _serve_plain_peer(directory: str, device: str, socket_descriptor: str) -> None:
    pipeline = _load_pipeline(directory).to(device)
    if isinstance(pipeline, diffusers.DDPMPipeline):
        pipeline = diffusers.DDIMPipeline(pipeline.unet, diffusers.DDIMScheduler.from_config(pipeline.scheduler.config))
    pipeline.set_progress_bar_config(disable=True)
    app, pipeline_lock = FastAPI(), threading.Lock()

    @app.post("/generate")
    def generate_image(request: dict) -> dict:
        conditioning = {"prompt": request["prompt"]} if "prompt" in request else {}
        with pipeline_lock:
            generator = torch.Generator().manual_seed(request["seed"])
            (image,) = pipeline(**conditioning, generator=generator, num_inference_steps=request["steps"]).images
        image.save(file := io.BytesIO(), "png")
        return {
            "images": [{"b64": base64.b64encode(file.getvalue()).decode()}],
            "evaluations": request["steps"],
        }

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(socket_descriptor))])


class AdapterSwitcher:
    """Switches a compiled UNet between LoRAs of equal shapes, all on the device, with no recompilation.

    Merging costs nothing in a step, but the weights cannot be frozen. Otherwise the factors are swapped, as in PEFT's
    hot-swapping, but beside frozen weights, which PEFT does not allow.
    """

    def __init__(self, paths: list[Path], *, merges: bool) -> None:
        self.paths, self.merges = paths, merges

    def attach(self, unet: torch.nn.Module) -> None:
        self._files = [
            {key: tensor.to(unet.device, unet.dtype) for key, tensor in load_file(path).items()} for path in self.paths
        ]
        names = [key.removeprefix("unet.").removesuffix(".lora_A.weight") for key in self._files[0] if "lora_A" in key]
        self._layers = {name: unet.get_submodule(name) for name in names}
        self._base_weights = {name: layer.weight.detach().clone() for name, layer in self._layers.items()}
        for name, layer in self._layers.items() if not self.merges else ():
            _ACTIVE_FACTORS[name] = [factor.clone() for factor in self._get_factors(0, name)]
            unet.set_submodule(name, _SwappableLayer(layer, name))

    @torch.no_grad()
    def switch(self, index: int) -> None:
        for name, layer in self._layers.items():
            down, up = self._get_factors(index, name)
            if self.merges:
                base = self._base_weights[name]
                layer.weight.copy_(torch.addmm(base.flatten(1), up.flatten(1), down.flatten(1)).view(base.shape))
            else:
                torch._foreach_copy_(_ACTIVE_FACTORS[name], [down, up])

    def _get_factors(self, index: int, name: str) -> list[torch.Tensor]:
        return [self._files[index % len(self._files)][f"unet.{name}.lora_{letter}.weight"] for letter in "AB"]


class _SwappableLayer(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.layer, self.name = layer, name

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        down, up = _ACTIVE_FACTORS[self.name]
        if down.dim() == 2:
            return self.layer(x) + functional.linear(functional.linear(x, down), up)
        hidden = functional.conv2d(x, down, None, self.layer.stride, self.layer.padding)
        return self.layer(x) + functional.conv2d(hidden, up)


class TunedPipeline:
    """A text-to-image pipeline in `dtype` with a compiled denoiser and VAE decoder, and no HTTP or PNG encoding."""

    def __init__(self, directory: str, device: str, dtype: torch.dtype, loras: AdapterSwitcher | None = None) -> None:
        self._pipeline = pipeline = _load_pipeline(directory, dtype).to(device)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.vae.decoder = _compile_network(pipeline.vae.decoder, device)
        denoiser_name = "unet" if "unet" in pipeline.components else "transformer"
        setattr(pipeline, denoiser_name, _compile_network(getattr(pipeline, denoiser_name), device, loras))

    def generate_images(self, seeds: range, steps: int) -> np.ndarray:
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        prompts = ["a lighthouse"] * len(seeds)
        return self._pipeline(prompts, num_inference_steps=steps, generator=generators, output_type="np").images

    def compile_vae_encoder(self, device: str) -> None:
        self._pipeline.vae.encoder = _compile_network(self._pipeline.vae.encoder, device)

    def measure_call_seconds(self, **arguments) -> float:
        start = time.perf_counter()
        self._pipeline(**arguments, output_type="np")
        return time.perf_counter() - start

    def measure_seconds(self, prompts: list[str], steps: int, batch_size: int, **arguments) -> float:
        start = time.perf_counter()
        for offset in range(0, len(prompts), batch_size):
            batch = prompts[offset : offset + batch_size]
            self._pipeline(batch, num_inference_steps=steps, output_type="np", **arguments)
        return time.perf_counter() - start


class TunedControlNetPipeline(TunedPipeline):
    """Adds a compiled ControlNet, with one control map, to a Stable Diffusion pipeline."""

    def __init__(
        self, directory: str, controlnet_directory: str, image: Image.Image, device: str, dtype: torch.dtype
    ) -> None:
        super().__init__(directory, device, dtype)
        controlnet = diffusers.ControlNetModel.from_pretrained(controlnet_directory).to(device, dtype)
        pipeline_class = getattr(diffusers, type(self._pipeline).__name__.replace("Pipeline", "ControlNetPipeline"))
        pipeline = pipeline_class(**self._pipeline.components, controlnet=_compile_network(controlnet, device))
        pipeline.set_progress_bar_config(disable=True)
        self._pipeline = partial(pipeline, image=image)


class TunedPeer:
    """A pixel UNet in `dtype`, compiled, with UniPC at the fastest of `batch_sizes`, and no HTTP or PNG encoding."""

    EVALUATIONS = 10  # The NFE at which UniPC meets the error bound of standard quality.

    def __init__(
        self,
        directory: str,
        device: str,
        dtype: torch.dtype,
        batch_sizes: list[int],
        loras: AdapterSwitcher | None = None,
    ) -> None:
        pipeline = _load_pipeline(directory)
        unet = pipeline.unet
        self._device, self._dtype = device, dtype
        self._shape = (unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)
        self._scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config)
        self._unet = _compile_network(unet.to(device, dtype), device, loras)
        throughputs = {}
        for batch_size in batch_sizes:
            self.batch_size = batch_size
            self.generate_images(range(batch_size))  # Triggers compilation.
            throughputs[batch_size] = max(self.measure_images_per_second(batch_size) for _ in range(2))
        self.batch_size = max(throughputs, key=throughputs.get)

    def measure_images_per_second(self, min_image_count: int) -> float:
        """Round `min_image_count` up to full batches, and time their generation."""
        image_count = -(-min_image_count // self.batch_size) * self.batch_size
        start = time.perf_counter()
        self.generate_images(range(image_count))
        return image_count / (time.perf_counter() - start)

    @torch.no_grad()
    def generate_images(
        self, seeds: range, steps: int = EVALUATIONS, size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """Return uint8 [len(seeds), height, width, channels]. `size` is (width, height). A new shape recompiles."""
        batches, shape = [], (self._shape[0], *size[::-1]) if size else self._shape
        for offset in range(0, len(seeds), self.batch_size):
            x = sample_initial_noise(seeds[offset : offset + self.batch_size], shape).to(self._device)
            self._scheduler.set_timesteps(steps, device=self._device)
            for timestep in self._scheduler.timesteps:
                output = self._unet(x.to(self._dtype, memory_format=torch.channels_last), timestep).sample
                x = self._scheduler.step(output.float(), timestep, x).prev_sample
            batches.append(tensor_to_pixels(x).cpu().numpy())
        return np.concatenate(batches)


class PeakConvolution:
    """Estimates the device's peak FLOP rate by repeating one wide 3×3 convolution."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        batch_size = 16 if device == "cpu" else 512
        self._x, self._weight = (
            torch.randn(shape, device=device, dtype=dtype).to(memory_format=torch.channels_last)
            for shape in ((batch_size, 256, 32, 32), (256, 256, 3, 3))
        )

    def measure_gigaflops(self, repeat_count: int = 50) -> float:
        start = time.perf_counter()
        for _ in range(repeat_count):
            output = torch.conv2d(self._x, self._weight, padding=1)
        output[0, 0, 0, 0].item()  # Synchronizes with the device.
        return repeat_count * 2 * output.numel() * self._weight[0].numel() / (time.perf_counter() - start) / 1e9


def _compile_network(network: torch.nn.Module, device: str, loras: AdapterSwitcher | None = None) -> torch.nn.Module:
    torch._inductor.config.freezing = not (loras and loras.merges)
    network = network.to(memory_format=torch.channels_last).requires_grad_(False)
    if loras:
        loras.attach(network)
    return torch.compile(network, dynamic=False, mode="max-autotune" if device != "cpu" else None)


def _load_pipeline(directory: str, dtype: torch.dtype = torch.float32) -> diffusers.DiffusionPipeline:
    diffusers.logging.set_verbosity_error()
    diffusers.logging.disable_progress_bar()
    return diffusers.DiffusionPipeline.from_pretrained(directory, dtype=dtype, use_safetensors=True)


if __name__ == "__main__":
    _serve_plain_peer(*sys.argv[1:])
