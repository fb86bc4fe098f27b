"""The `Model` protocol: what the engine needs from a model. Each family of checkpoints is one adapter to it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from sigmaserve_models.info import Conditioning, ImageInputs, ModelInfo, Pixels

# The network's keyword arguments after `x` and `c_noise`, for one row: the tensors have no batch dimension.
Condition = dict[str, Tensor]
# All of the network's arguments for a batch: `x`, `c_noise`, then the condition.
NetworkInputs = dict[str, Tensor]
Shape = tuple[int, ...]

# The half-precision dtypes in which a module is numerically safe, in order of preference.
AutoDtypes = tuple[torch.dtype, ...]
PREFER_BF16: AutoDtypes = (torch.bfloat16, torch.float16)  # bf16 has the range of fp32.
PREFER_FP16: AutoDtypes = (torch.float16, torch.bfloat16)  # fp16 has three more bits of precision.
ONLY_BF16: AutoDtypes = (torch.bfloat16,)

# A larger image is encoded and decoded in overlapping tiles. Every family's native resolution is below this.
MAX_UNTILED_AREA = 1344**2


class MemoryUsage(NamedTuple):
    """The memory that is planned for one model, and the limits that keep it there. The default plans nothing."""

    device_bytes: int = 0  # Held while the model is loaded: weights, buffers, slots and graphs.
    # Held during one call, on the thread of each kind. The models on a device share both.
    vae_bytes: int = 0
    encoder_bytes: int = 0
    host_bytes: int = 0  # Offloaded weights.
    max_batch_size: int = 2**16  # In rows, at the native resolution.
    max_untiled_area: int = MAX_UNTILED_AREA
    controlnet_bytes: int = 0  # The part of `device_bytes` that caches the weights of ControlNets.
    prefill_bytes: int = 0  # The part of `device_bytes` that caches the results of `Prefill`s.

    @property
    def total_bytes(self) -> int:
        return self.device_bytes + self.vae_bytes + self.encoder_bytes


class Placement(NamedTuple):
    """The device and dtype that weights are loaded into, and the memory that they may use."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    memory_budget: int | None = None  # In bytes, for all models on the device. None is whatever is free.
    allows_offload: bool = True
    has_request_loras: bool = False
    loaded: tuple[MemoryUsage, ...] = ()  # Of the models that already share `memory_budget`.
    evicted: tuple[MemoryUsage, ...] = ()  # To plan as if all loaded models were gone: theirs, with `loaded` empty.
    has_controlnets: bool = False


class AutoPlacement(Placement):
    """`--precision auto` on a GPU: each component's family selects its dtype.

    `dtype` is bf16 if the device has native bf16 arithmetic, and otherwise fp16.
    """

    def select_dtype(self, candidates: Iterable[torch.dtype]) -> torch.dtype:
        """Return the first of the half-precision `candidates` that the device supports, or else fp32."""
        return next((dtype for dtype in candidates if dtype in (self.dtype, torch.float16)), torch.float32)


@dataclass(frozen=True, eq=False)
class Prefill:
    """Work of the denoiser that depends only on the conditioning, so that it runs once and not in every step."""

    # Takes the network, with the request's LoRAs, and the conditional embeddings as a batch of one row on the device.
    # Returns tensors for one row, which replace the placeholders of the same names in both rows of each image.
    run: Callable[[Callable[..., Tensor], NetworkInputs], NetworkInputs]
    byte_count: int  # Of that result.


class Embeddings(NamedTuple):
    """The encoded conditioning of one image."""

    conditional: Condition
    unconditional: Condition | None = None  # The same names and shapes as `conditional`. None without CFG.
    prefill: Prefill | None = None


class InitLatents(NamedTuple):
    """The source image of img2img or inpainting, in the space of the sampler state."""

    x0: Tensor  # [channels, height, width]
    mask: Tensor | None = None  # [1, height, width]. Where it is 0, x0 replaces the denoised sample.


class Model(Protocol):
    """A denoising network with its encoders and decoder. The default methods suit a pixel-space model."""

    info: ModelInfo
    # F(c_in·x, c_noise, **condition), with the shape of x. No row of its output may depend on another row.
    network: nn.Module
    # The other modules by name, such as text encoders and the VAE.
    components: Mapping[str, Any] = {}
    # The cache key of converted networks: it changes whenever `network` computes a different function.
    fingerprint: str | None  # None if the network's code is the user's.
    # If True, encoding and decoding run networks, so the engine moves them to background threads.
    has_auxiliary_networks: bool = False
    has_prefill: bool = False  # If True, `Embeddings` may have a `Prefill`, which calls `network` at other shapes.
    auto_dtypes: AutoDtypes = ONLY_BF16  # Of `network`. Unknown code may overflow in fp16.
    memory: MemoryUsage = MemoryUsage()

    def encode_conditioning(self, conditioning: Conditioning, image_inputs: ImageInputs) -> Embeddings: ...

    def encode_image(self, image: Tensor) -> Tensor:
        """Invert `decode` deterministically for one image: [channels, height, width] in [-1, 1]."""
        return image

    def prepare_init_latents(self, image_inputs: ImageInputs) -> InitLatents | None:
        """Encode the source image and downsample its mask, on the host. Return None if there is no source image."""
        if image_inputs.image is None:
            return None
        x0 = self.encode_image(pixels_to_tensor(image_inputs.image) * 2 - 1).float().cpu()
        if image_inputs.mask is None:
            return InitLatents(x0)
        # Max pooling repaints a latent if any of its pixels is masked.
        mask = nn.functional.adaptive_max_pool2d(pixels_to_tensor(image_inputs.mask[..., None]), x0.shape[1:])
        return InitLatents(x0, mask)

    def get_residual_shapes(self, state_shape: Shape) -> list[Shape]:
        """Return the shapes of one row's ControlNet residuals. `network` takes all or none, after its condition."""
        return []

    def apply_guidance(self, conditional: Tensor, unconditional: Tensor, guidance: Tensor) -> Tensor:
        """Apply CFG to two network outputs. Equal outputs must be returned unchanged.

        Args:
            conditional, unconditional: [batch, channels, height, width]
            guidance: [batch, 1, 1, 1]
        """
        origin = unconditional if self.info.neutral_guidance else conditional
        return origin + guidance * (conditional - unconditional)

    def decode(self, x: Tensor) -> Tensor:
        """Decode final states [batch, *state_shape] into images [batch, channels, height, width] in [-1, 1]."""
        return x

    def get_preview_decoder(self) -> Callable[[Tensor], Tensor]:
        """Return a cheap approximation of `decode` at the state's resolution. The first call may be slow."""
        return self.decode

    def check_safety(self, images: Tensor) -> Tensor:
        """Return the safety checker's flags [batch] for `images`: [batch, channels, height, width] in [-1, 1]."""
        return images.new_zeros(len(images), dtype=torch.bool)

    def clear_caches(self) -> None:
        """Free the device memory that only saves time."""
        return


def pixels_to_tensor(pixels: Pixels) -> Tensor:
    """Convert uint8 [height, width, channels] to float [channels, height, width] in [0, 1]."""
    return torch.tensor(pixels).permute(2, 0, 1).contiguous() / 255


def tensor_to_pixels(images: Tensor) -> Tensor:
    """Convert float [batch, channels, height, width] in [-1, 1] to uint8 [batch, height, width, channels]."""
    return ((images / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1)


def sample_initial_noise(seeds: Iterable[int], shape: tuple[int, ...]) -> Tensor:
    """Return [len(seeds), *shape]: the first Gaussian sample of each seed's CPU generator."""
    return torch.stack([torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed)) for seed in seeds])


def make_example_inputs(model: Model, shape: tuple[int, ...], condition: Condition, batch_size: int) -> NetworkInputs:
    """Return host inputs for tracing, compiling and profiling. Row i does not depend on `batch_size`."""
    c_noise = model.info.preconditioner.get_scalings([(1 + row % 7) / 4 for row in range(batch_size)]).c_noise
    inputs = {"x": sample_initial_noise(range(batch_size), shape), "c_noise": torch.tensor(c_noise).float()}
    return inputs | {name: torch.stack([tensor.cpu()] * batch_size) for name, tensor in condition.items()}


def make_example_residuals(model: Model, shape: Shape, batch_size: int) -> NetworkInputs:
    """Return the network's residual inputs, as zeros that take no memory."""
    shapes = enumerate(model.get_residual_shapes(shape))
    return {f"residual_{index}": torch.zeros(()).expand(batch_size, *each) for index, each in shapes}


class CastNetwork(nn.Module):
    """Runs a network in `dtype` and `memory_format`, with fp32 inputs and output.

    `c_noise` stays in fp32, because half precision cannot represent a timestep such as 999.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype, memory_format: torch.memory_format) -> None:
        super().__init__()
        self.network = network
        self._dtype = dtype
        self._memory_format = memory_format
        self.eval()

    def forward(self, x: Tensor, c_noise: Tensor, **condition: Tensor) -> Tensor:
        """x: [batch, channels, height, width]; c_noise: [batch]; each condition tensor: [batch, ...]."""
        cast = {name: t.to(self._dtype) if t.is_floating_point() else t for name, t in condition.items()}
        output: Tensor = self.network(x.to(self._dtype, memory_format=self._memory_format), c_noise, **cast)
        return output.float()
