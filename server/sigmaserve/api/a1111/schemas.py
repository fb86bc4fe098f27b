"""A1111's request bodies. As in A1111, an unknown field is ignored, so nothing keeps a client's `url` or `auth`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from sigmaserve.errors import FieldError, sanitize_text
from sigmaserve.service.inputs.json_reader import JsonObject, decode_base64, load_json
from sigmaserve.service.inputs.parser import resolve_file_field, validate_model
from sigmaserve.service.inputs.schemas import MAX_PROMPT_LENGTH, PROMPT_FIELDS, RANDOM_SEED

_File = Annotated[bytes, Field(strict=True), WithJsonSchema({"type": "string"})]

# What A1111 can do and this server cannot, with the values at which it changes no image. So does an empty one.
_NEUTRAL_FIELDS: dict[str, tuple[object, ...]] = {
    "restore_faces": (False,),
    "tiling": (False,),
    "styles": ([""],),
    "script_name": (),
    "infotext": (),
    "refiner_checkpoint": ("None", "none"),
    "disable_extra_networks": (False,),
    "s_min_uncond": (0,),
}
_NEUTRAL_TXT2IMG_FIELDS = _NEUTRAL_FIELDS | {"enable_hr": (False,)}
_NEUTRAL_IMG2IMG_FIELDS = _NEUTRAL_FIELDS | {"initial_noise_multiplier": (1,), "latent_mask": (), "mask_round": (True,)}
_NEUTRAL_SETTINGS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("face_restoration", "tiling", "img2img_color_correction", "img2img_fix_steps"), (False,)),
    **dict.fromkeys(("always_discard_next_to_last_sigma", "sgm_noise_multiplier", "sdxl_clip_l_skip"), (False,)),
    **dict.fromkeys(("sigma_min", "sigma_max", "rho", "s_churn", "s_min_uncond", "skip_early_cond"), (0,)),
    **dict.fromkeys(("eta_ddim", "eta_noise_seed_delta", "img2img_extra_noise", "token_merging_ratio"), (0,)),
    **dict.fromkeys(("eta_ancestral", "s_noise", "initial_noise_multiplier"), (1,)),
    "sd_vae": ("Automatic", "auto", "None"),
    "sd_hypernetwork": ("None",),
    "sd_noise_schedule": ("Default",),
    "emphasis": ("Original",),
    "forge_additional_modules": (),
}


class Options(BaseModel):
    """The settings that a client can change."""

    sd_model_checkpoint: str | None = Field(default=None, description="A `title` from `sd-models`.", max_length=4096)
    CLIP_stop_at_last_layers: int | None = Field(default=None, description="1, or 0, is the last layer.", ge=0, le=100)

    def merge(self, overrides: Self) -> Self:
        return self.model_copy(update=overrides.model_dump(exclude_none=True))


class Txt2ImgRequest(BaseModel):
    """An unset field has the model's default."""

    model_config = ConfigDict(allow_inf_nan=False)

    prompt: str = Field("", description="In A1111's syntax.", max_length=MAX_PROMPT_LENGTH)
    negative_prompt: str = Field("", description="It has no effect without CFG.", max_length=MAX_PROMPT_LENGTH)
    seed: int = Field(RANDOM_SEED, description="−1 is random.", ge=RANDOM_SEED, lt=2**62)
    subseed: int = Field(RANDOM_SEED, description="The first variation's seed.", ge=RANDOM_SEED, lt=2**62)
    subseed_strength: float = Field(0, description="The interpolation fraction toward `subseed`.", ge=0, le=1)
    batch_size: int = Field(1, description="Multiplied by `n_iter`, the number of images.", ge=1, lt=2**31)
    n_iter: int = Field(1, description="Multiplied by `batch_size`, the number of images.", ge=1, lt=2**31)
    width: int | None = Field(None, description="Rounded down to the model's stride.", ge=1, lt=2**31)
    height: int | None = Field(None, description="Rounded down to the model's stride.", ge=1, lt=2**31)
    steps: int | None = Field(None, description="The number of sampling steps.", ge=1, lt=2**31)
    cfg_scale: float | None = Field(None, description="The CFG scale. 1 disables CFG.", ge=1, le=100)
    distilled_cfg_scale: float | None = Field(None, description="FLUX's distilled guidance.", ge=0, le=100)
    sampler_name: str = Field("", description="A name from `samplers`.", max_length=100)
    sampler_index: str = Field("", description="Used if `sampler_name` is unset.", max_length=100)
    scheduler: str = Field("", description="A name or label from `schedulers`.", max_length=100)
    eta: float | None = Field(None, description="For `DDIM`, `Euler a` and the SDE samplers.")
    s_churn: float = Field(0, description="For `Euler` and `Heun`.", ge=0)
    s_tmin: float = Field(0, description="The minimum sigma at which churn applies.", ge=0)
    s_tmax: float = Field(0, description="The maximum sigma at which churn applies. 0 is infinity.", ge=0)
    s_noise: float = Field(1, description="The scale of the churn noise.", ge=0, le=10)
    clip_skip: int | None = Field(None, description="SD.Next's `CLIP_stop_at_last_layers`.", ge=0, le=100)
    override_settings: Options = Field(default_factory=Options, description="Replaces `options` for this request.")
    override_settings_restore_afterwards: bool = Field(True, description="If false, they become `options`.")
    send_images: bool = Field(True, description="If false, `images` is empty.")


class Img2ImgRequest(Txt2ImgRequest):
    init_images: list[_File] = Field(description="Base64 files: one, or one for each image of a batch.", min_length=1)
    denoising_strength: float = Field(0.75, description="The fraction of the steps to run.", ge=0, le=1)
    resize_mode: int = Field(0, description="0 stretches, 1 crops, and 2 pads with the edge pixels.", ge=0, le=2)
    mask: _File | None = Field(None, description="Its opaque pixels are repainted, or if all are, its white ones.")
    mask_blur: int | None = Field(None, description="Sets both `mask_blur_x` and `mask_blur_y`.", ge=0, le=256)
    mask_blur_x: int = Field(4, description="The standard deviation of the mask's blur, in pixels.", ge=0, le=256)
    mask_blur_y: int = Field(4, description="Likewise, vertically.", ge=0, le=256)
    inpainting_mask_invert: bool = Field(False, description="Repaint the pixels outside the mask.")
    inpainting_fill: int = Field(0, description="0 starts from nearby colors, and 1 from the original.", ge=0, le=1)
    inpaint_full_res: bool = Field(True, description="Repaint only the masked region, at `width` × `height`.")
    inpaint_full_res_padding: int = Field(0, description="The margin of that region, in pixels.", ge=0, lt=2**16)


Body = TypeVar("Body", bound=Txt2ImgRequest)


def parse_options(body: bytes) -> Options:
    return _validate_options(_load_object(body))


def parse_txt2img(body: bytes) -> Txt2ImgRequest:
    return _validate_request(Txt2ImgRequest, _load_object(body), _NEUTRAL_TXT2IMG_FIELDS)


def parse_img2img(body: bytes) -> Img2ImgRequest:
    fields = _load_object(body)
    if isinstance(files := fields.get("init_images"), list):
        fields["init_images"] = [_decode_file("init_images", file) for file in files]
    fields["mask"] = _decode_file("mask", fields.get("mask")) or None
    if not fields["mask"]:
        fields.pop("inpainting_fill", None)
    return _validate_request(Img2ImgRequest, fields, _NEUTRAL_IMG2IMG_FIELDS)


def _load_object(body: bytes) -> dict[str, Any]:
    def resolve_field(key: str, is_in_list: bool) -> str:
        return key if key == "init_images" else resolve_file_field(key, is_in_list)

    return _to_dict(load_json(body, resolve_field), None)


def _to_dict(value: object, field: str | None) -> dict[str, Any]:
    """Return the pairs of a JSON object that are set. An empty string is unset, unless it is a prompt."""
    if not isinstance(value, JsonObject):
        raise FieldError(field, f"{field or 'The body'} must be a JSON object.", "invalid_json")
    return {key: item for key, item in value if item is not None and (item != "" or key in PROMPT_FIELDS)}


def _decode_file(field: str, value: object) -> object:
    return decode_base64(field, [value]) if isinstance(value, str) else value


def _validate_request(schema: type[Body], fields: dict[str, Any], neutral: Mapping[str, tuple[object, ...]]) -> Body:
    _check_neutral(fields, neutral)
    resize_sides = [fields.get(f"seed_resize_from_{side}") for side in "wh"]
    if all(isinstance(side, int | float) and side > 0 for side in resize_sides):
        raise _create_unsupported_error("seed_resize_from_w")
    for name, script in _to_dict(fields.get("alwayson_scripts") or JsonObject(), "alwayson_scripts").items():
        if _is_script_enabled(_to_dict(script, "alwayson_scripts").get("args")):
            raise _create_unsupported_error("alwayson_scripts", f"The script {sanitize_text(name)} in alwayson_scripts")
    settings = _to_dict(fields.get("override_settings") or JsonObject(), "override_settings")
    return validate_model(schema, fields | {"override_settings": _validate_options(settings)})


def _validate_options(settings: dict[str, Any]) -> Options:
    _check_neutral(settings, _NEUTRAL_SETTINGS)
    return validate_model(Options, settings)


def _check_neutral(fields: dict[str, Any], neutral_values: Mapping[str, tuple[object, ...]]) -> None:
    for name, values in neutral_values.items():
        if fields.get(name) not in (None, [], *values):
            raise _create_unsupported_error(name)


def _is_script_enabled(arguments: object) -> bool:
    """Extensions take either a leading flag, or objects that each have `enabled`."""
    if not isinstance(arguments, list):
        return bool(arguments)
    is_disabled = (isinstance(item, JsonObject) and dict(item).get("enabled") is False for item in arguments)
    return arguments[:1] != [False] and not all(is_disabled)


def _create_unsupported_error(field: str, subject: str | None = None) -> FieldError:
    message = f"{subject or field} would change the image in A1111, and this server does not support it. Remove it."
    return FieldError(field, message, "unsupported_field")
