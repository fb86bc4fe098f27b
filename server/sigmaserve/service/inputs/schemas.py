"""The request schemas. `processor.py` validates what depends on the model."""

from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, StrictStr, WithJsonSchema, create_model
from pydantic_core import PydanticCustomError

from sigmaserve_models.info import PromptSyntax
from sigmaserve_models.sampling.samplers import SamplerName, Variance
from sigmaserve_models.sampling.schedules import ScheduleName

ImageFormat = Literal["png", "jpeg", "webp"]
MetadataMode = Literal["settings", "all", "none"]

# JSON carries files in base64, which `parser.decode_base64_fields` decodes.
FILE_FIELDS = ("image", "mask", "noise")  # Each is one file.
BINARY_FIELDS = (*FILE_FIELDS, "reference_images", "controlnets")  # Each has files, which `parameters` omits.
SIGMA_LIST_FIELDS = ("sigmas", "guidance_interval")
PROMPT_FIELDS = ("prompt", "negative_prompt")
MAX_LORAS = 8
MAX_LORA_SCALE = 100  # Far above any useful scale. It keeps the product with a factor within half precision.
MAX_CONTROLNETS = 3
MAX_REFERENCE_IMAGES = 16  # Each model has its own, lower limit.
RANDOM_SEED = -1
MIN_SIGMA = 1e-6
# Far above any model's token limit. It keeps prompts of megabytes out of the tokenizer.
MAX_PROMPT_LENGTH = 20_000


def _accept_file_or(decoded_type: type) -> PlainValidator:
    """Return a validator that accepts a file's bytes or an instance of `decoded_type`."""

    def validate(value: object) -> object:
        if not isinstance(value, bytes | decoded_type):
            raise PydanticCustomError("file_type", "should be a file, not {type}", {"type": type(value).__name__})
        return value

    return PlainValidator(validate)


ImageData = Annotated[bytes | Image.Image, _accept_file_or(Image.Image), WithJsonSchema({"type": "string"})]
NoiseData = Annotated[bytes | np.ndarray, _accept_file_or(np.ndarray), WithJsonSchema({"type": "string"})]
Sigma = Annotated[float, Field(ge=MIN_SIGMA)]


def _optional(description: str, **constraints: Any) -> Any:
    return Field(None, description=description, **constraints)


class RequestLora(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", frozen=True)

    name: str = Field(description="A name from `GET /loras`.", min_length=1, max_length=1000)
    scale: float = Field(1.0, description="Multiplies the LoRA's update.", ge=-MAX_LORA_SCALE, le=MAX_LORA_SCALE)


class PinnedLora(RequestLora):
    """What `LoraStore.acquire` replaces a `RequestLora` with. No client can send one."""

    sha256: str
    path: str


class RequestControlNet(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", frozen=True)

    name: str = Field(description="A name from `GET /controlnets`.", min_length=1, max_length=1000)
    image: ImageData | None = _optional("The finished control map. A request requires it, and `parameters` omits it.")
    scale: float = Field(1.0, description="Multiplies the ControlNet's residuals.", ge=-10, le=10)
    start: float = Field(0.0, description="The fraction of the steps from which it applies.", ge=0, lt=1)
    end: float = Field(1.0, description="The fraction of the steps up to which it applies.", gt=0, le=1)
    mode: int | None = _optional("The index of the control type, for a Union ControlNet.", ge=0, lt=100)


class PinnedControlNet(RequestControlNet):
    """What `ControlNetStore.acquire` replaces a `RequestControlNet` with. No client can send one."""

    sha256: str
    path: str


class GenerateRequest(BaseModel):
    """Every field is optional, and `null` means unset."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    model: str | None = _optional("A model name from `GET /models`. Default: the first.")
    prompt: str | None = _optional("The prompt, for a text-conditioned model.", max_length=MAX_PROMPT_LENGTH)
    negative_prompt: str | None = _optional(
        "The prompt that classifier-free guidance (CFG) steers away from.", max_length=MAX_PROMPT_LENGTH
    )
    prompt_syntax: PromptSyntax | None = _optional(
        "`weighted`, the default, applies `<lora:name:scale>`, and on SD 1, 2 and XL `(text:1.3)` and `BREAK`. "
        "`a1111` adds all of A1111's emphasis. `literal` keeps everything as text."
    )
    clip_skip: int | None = _optional("The CLIP layer, as A1111 counts: 1 is the last, 2 the one before.", ge=1, le=100)
    loras: list[RequestLora] | None = _optional(
        'The LoRAs to apply, as in `[{"name": "style", "scale": 0.8}]`.', max_length=MAX_LORAS, fail_fast=True
    )
    class_label: int | StrictStr | None = _optional("A class index or name. Default: the seed modulo the class count.")
    guidance: float | None = _optional("The guidance (CFG) scale. Default: the model's.", ge=0, le=100)
    guidance_scale: float | None = _optional("`guidance` as the model's diffusers pipeline defines it.", ge=0, le=100)
    true_cfg_scale: float | None = _optional("The CFG scale, never a distilled one. 1 disables CFG.", ge=1, le=100)
    guidance_rescale: float | None = _optional("Counters the overexposure of CFG; 0 by default.", ge=0, le=1)
    guidance_interval: list[Annotated[float, Field(ge=0)]] | None = _optional(
        "`[sigma_low, sigma_high]`. Outside it a step has no CFG, and takes half the time.", min_length=2, max_length=2
    )
    step_cache: float | None = _optional(
        "A transformer reuses its later blocks while the first one's output changes by less. 0 is off.", ge=0, le=1
    )
    n: int | None = _optional("The number of images. Image i uses `seed + i`.", ge=1)
    seed: int | None = _optional("The seed of the first image; random if unset or −1.", ge=RANDOM_SEED, lt=2**63)
    width: int | None = _optional("A multiple of the model's stride, up to twice the native width.", ge=1, lt=2**31)
    height: int | None = _optional("A multiple of the model's stride, up to twice the native height.", ge=1, lt=2**31)
    steps: int | None = _optional("The number of sampling steps.", ge=1)
    sampler: Literal["auto", SamplerName] | None = _optional("`auto` uses a calibrated plan or the baseline sampler.")
    schedule: Literal["auto", ScheduleName] | None = _optional("The spacing of the sigmas. Also spelled `scheduler`.")
    rho: float | None = _optional("ρ of the `karras` schedule; 7 by default.", ge=0.1, le=100)
    sigma_min: Sigma | None = _optional("The last sigma before 0. Default: the model's minimum.")
    sigma_max: Sigma | None = _optional("The first sigma. Default: the model's maximum.")
    shift: float | None = _optional("Shifts the `cosine` and `flow` schedules toward high noise.", ge=0.001, le=1000)
    log_mean: float | None = _optional("The mean of ln σ in `lognormal`; −1.2 by default.", ge=-10, le=10)
    log_std: float | None = _optional("The standard deviation of ln σ in `lognormal`; 1.2 by default.", ge=0.1, le=100)
    sigmas: list[Annotated[float, Field(ge=0)]] | None = _optional(
        "Decreasing sigmas, instead of `steps` and `schedule`. The final 0 is optional.", min_length=1, fail_fast=True
    )
    eta: float | None = _optional("η, the noise scale of `ddim` (default 0) and the SDE samplers (1).", ge=0, le=1)
    variance: Variance | None = _optional("The step variance of `ddpm`. `large` needs hundreds of steps.")
    s_churn: float | None = _optional("The amount of churn in `euler` and `heun`; 0 by default.", ge=0)
    s_tmin: float | None = _optional("The minimum sigma at which churn applies.", ge=0)
    s_tmax: float | None = _optional("The maximum sigma at which churn applies.", ge=0)
    s_noise: float | None = _optional("The scale of the churn noise; 1 by default.", ge=0, le=10)
    plan: str | None = _optional("The id of a calibrated plan, from a response or `GET /models`.", max_length=100)
    clip: bool | None = _optional("Clamp each denoised sample to the data range.")
    image: ImageData | None = _optional("The source image for img2img or inpainting: a base64 file or a `data:` URI.")
    strength: float | None = _optional("The denoising strength: 0.8 by default, 1 with a mask.", ge=0, le=1)
    mask: ImageData | None = _optional("The inpainting mask, encoded like `image`. White is repainted; black is kept.")
    reference_images: list[ImageData] | None = _optional(
        "The images that an instruction-editing model conditions on, each encoded like `image`.",
        max_length=MAX_REFERENCE_IMAGES,
        fail_fast=True,
    )
    controlnets: list[RequestControlNet] | None = _optional(
        'The ControlNets to apply, as in `[{"name": "canny", "image": BASE64, "scale": 0.8}]`.',
        max_length=MAX_CONTROLNETS,
        fail_fast=True,
    )
    noise: NoiseData | None = _optional("The initial noise: a base64 safetensors file, as `POST /invert` returns.")
    blend_seed: int | None = _optional("Interpolate the initial noise toward this seed's.", ge=0, lt=2**63)
    blend: float | None = _optional("The interpolation fraction toward `blend_seed`; 0.5 by default.", ge=0, le=1)
    format: ImageFormat | None = _optional("The output file format; `png` by default.")
    file_quality: int | None = _optional("For `jpeg` (95 by default) and `webp` (lossless by default).", ge=0, le=100)
    metadata: MetadataMode | None = _optional("What the file stores. The default, `settings`, omits the prompts.")
    stream: bool | None = _optional("Respond with server-sent events (SSE), including previews.")
    timeout: float | None = _optional("A deadline in seconds, after which the response is a 504.", gt=0, le=86400)

    def get_set_fields(self) -> dict[str, Any]:
        """Return the fields that are not None. Unlike `model_dump`, this passes images and arrays through."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def condition_images(self) -> list[ImageData | None]:
        """The reference images and the control images."""
        return [*(self.reference_images or ()), *(controlnet.image for controlnet in self.controlnets or ())]

    @property
    def has_images(self) -> bool:
        return bool(self.image is not None or self.reference_images or self.controlnets)

    @property
    def upload_bytes(self) -> int:
        """The memory that the binary fields hold."""
        if self.model_fields_set.isdisjoint(BINARY_FIELDS):
            return 0
        files = (self.image, self.mask, self.noise, *self.condition_images)
        return sum(_count_bytes(data) for data in files if data is not None)


def _count_bytes(data: bytes | Image.Image | np.ndarray) -> int:
    if isinstance(data, Image.Image):
        return data.width * data.height * len(data.getbands())
    return len(data) if isinstance(data, bytes) else data.nbytes


_INVERSION_NAMES = (
    *("image", "model", "prompt", "negative_prompt", "class_label", "width", "height", "timeout"),
    *("prompt_syntax", "clip_skip", "loras", "guidance", "guidance_scale", "true_cfg_scale", "guidance_rescale"),
    "guidance_interval",
    *("steps", "schedule", "rho", "sigma_min", "sigma_max", "shift", "log_mean", "log_std", "sigmas"),
)
_inversion_fields: dict[str, Any] = {
    name: (field.annotation, field) for name, field in GenerateRequest.model_fields.items() if name in _INVERSION_NAMES
}
InvertRequest: type[BaseModel] = create_model("InvertRequest", **_inversion_fields)

# The keys are part of the published OpenAPI document.
EXAMPLES: dict[str, dict[str, Any]] = {
    "A good image": {},
    "Four images that can be made again": {"n": 4, "seed": 7},
    "DDIM with some fresh noise": {"sampler": "ddim", "steps": 20, "eta": 0.5},
    "Heun on Karras levels": {"sampler": "heun", "schedule": "karras", "rho": 7, "steps": 18},
    "Your own levels": {"sigmas": [40, 12, 4, 1.5, 0.5, 0.15]},
}
