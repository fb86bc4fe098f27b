"""The response schemas. Their class names are the component names in the published OpenAPI document."""

from typing import Literal

from pydantic import BaseModel, Field

from sigmaserve.config import Precision
from sigmaserve.protocol import ModelState
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve_models.spec import Prediction


class GeneratedImage(BaseModel):
    b64: str | None = Field(description="The image file in base64. Null if the image is flagged.")
    seed: int
    flagged: bool = Field(False, description="The safety checker's result. Absent if the model has none.")


class Timings(BaseModel):
    queue_ms: float
    compute_ms: float


class Description(BaseModel):
    parameters: GenerateRequest = Field(description="The resolved request. Post it to reproduce the images.")
    evaluations: int = Field(description="The number of network evaluations (NFE) for one image.")
    weights_hash: str
    lora_hashes: dict[str, str] = Field({}, description="Each LoRA file's SHA-256, by name. Absent without LoRAs.")
    controlnet_hashes: dict[str, str] = Field({}, description="Likewise for each ControlNet.")
    image_hashes: dict[str, list[str]] = Field(
        {}, description="The SHA-256 of each file in `reference_images` and in `controlnets`. Absent without either."
    )
    preconditioning: str = Field(description="The prediction type, σ_min, σ_max and σ_data.")
    precision: Precision


class ResolveReply(Description):
    levels: list[float] = Field(description="The sigma of each network evaluation.")


class _Response(Description):
    id: str
    model: str
    timings: Timings


class GenerateReply(_Response):
    images: list[GeneratedImage]


class InvertReply(_Response):
    noise: str = Field(description="Post it to `/generate` with `parameters` to reconstruct the image.")


class ModelLimits(BaseModel):
    max_steps: int
    max_images: int
    max_width: int
    max_height: int
    stride: int
    resizable: bool = Field(description="If false, the maximum size is the only supported size.")
    max_prompt_tokens: int | None = None
    max_clip_skip: int | None = None
    max_reference_images: int | None = None
    sigma_max: float


class PlanCard(BaseModel):
    id: str
    steps: int
    size: tuple[int, int]
    size_range: tuple[tuple[int, int], tuple[int, int]] | None = Field(
        None, description="The smallest and the largest size to which the plan applies, if not only to `size`."
    )
    guidance: tuple[float, float] = Field(description="The range of guidance scales to which the plan applies.")
    error: float = Field(description="The RMSE against the converged image, in 8-bit units.")
    detail: float


class ModelStatus(BaseModel):
    name: str
    state: ModelState
    error: str | None = Field(None, description="Why the last load failed.")


class ModelCard(BaseModel):
    name: str
    state: Literal["loaded"]
    family: str
    prediction: Prediction
    weights_hash: str = Field(description="The SHA-256 of the weights.")
    precision: Precision
    runner: str
    devices: list[str]
    full_batch: int = Field(description="The number of images that saturates all devices.")
    defaults: GenerateRequest = Field(description="The parameters of an empty request.")
    limits: ModelLimits
    fields: list[str] = Field(description="The request fields that this model accepts.")
    samplers: dict[str, list[str]] = Field(description="The supported samplers and their options.")
    schedules: dict[str, list[str]] = Field(description="The supported schedules and their options.")
    prompt_syntaxes: list[str] = Field(description="The supported values of `prompt_syntax`.")
    labels: list[str]
    safety_checker: bool
    plans: list[PlanCard]


class ModelList(BaseModel):
    models: list[ModelCard | ModelStatus]


class Health(BaseModel):
    status: Literal["live", "ready"]
