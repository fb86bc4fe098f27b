"""The supported families: for each, its pipelines, its components and its adapter."""

from dataclasses import dataclass, field
from pkgutil import resolve_name

from sigmaserve_models.families.components import Components, Config
from sigmaserve_models.model import ONLY_BF16, PREFER_BF16, PREFER_FP16, AutoDtypes, Model
from sigmaserve_models.utils.errors import SetupError


@dataclass(frozen=True)
class Family:
    """One registry entry. The order of the components is the order of the weights hash, so it must not change."""

    # Class names without "Pipeline", "Img2Img" and "Inpaint". Other pipelines use the same denoiser classes
    # with other inputs, so a match on the denoiser alone would generate wrong images.
    pipelines: tuple[str, ...]
    denoiser_class: str
    components: tuple[str, ...]  # The modules to load, the denoiser first. A text encoder implies its tokenizer.
    adapter: str  # "module:class" in this package. It is imported on use, since an import takes seconds.
    optional_components: tuple[str, ...] = ()
    # What `--precision auto` selects from on a GPU, by component. The default is PREFER_BF16.
    auto_dtypes: dict[str, AutoDtypes] = field(default_factory=dict)
    # By component, the submodules that the adapter never calls. They are not loaded, and a file may omit them.
    unused_modules: dict[str, tuple[str, ...]] = field(default_factory=dict)
    takes_references: bool = False  # If True, the memory plan has room for a reference image of the native size.
    has_vision_tower: bool = False  # If True, the text encoder reads the references, through the image processor.

    @property
    def denoiser_name(self) -> str:
        return self.components[0]

    def get_auto_dtypes(self, component: str) -> AutoDtypes:
        return self.auto_dtypes.get(component, PREFER_BF16)

    def create_model(self, components: Components) -> Model:
        model: Model = resolve_name(f"{__package__}.{self.adapter}")(components)
        model.auto_dtypes = self.get_auto_dtypes(self.denoiser_name)
        return model


_UNET_2D_PIPELINES = ("DDPM", "DDIM", "PNDM", "LDM")
_ONE_TEXT_ENCODER = ("transformer", "vae", "text_encoder")
_TWO_TEXT_ENCODERS = (*_ONE_TEXT_ENCODER, "text_encoder_2")
_OVERFLOWS_IN_FP16 = dict.fromkeys(_ONE_TEXT_ENCODER, ONLY_BF16)
PIXEL_UNET = Family(_UNET_2D_PIPELINES, "UNet2DModel", ("unet",), "unet_2d:PixelUNet")


def _list_unused_layers(prefix: str, first_index: int, layer_count: int) -> tuple[str, ...]:
    """Return the end of a language model whose last hidden state in use precedes layer `first_index`."""
    return *(f"{prefix}.layers.{index}" for index in range(first_index, layer_count)), f"{prefix}.norm", "lm_head"


_UNUSED_MISTRAL_MODULES = ("model.vision_tower", "model.multi_modal_projector")

# The first match is used.
FAMILIES = (
    Family(_UNET_2D_PIPELINES, "UNet2DModel", ("unet", "vae"), "unet_2d:LatentUNet"),
    Family(_UNET_2D_PIPELINES, "UNet2DModel", ("unet", "vqvae"), "unet_2d:LatentUNet"),
    PIXEL_UNET,
    Family(("DiT",), "DiTTransformer2DModel", ("transformer", "vae"), "dit:DiT"),
    Family(
        ("StableDiffusion", "StableDiffusionXL", "LatentConsistencyModel"),
        "UNet2DConditionModel",
        ("unet", "vae", "text_encoder"),
        "stable_diffusion:StableDiffusion",
        optional_components=("text_encoder_2", "safety_checker"),
        # These checkpoints are published in fp16, which bf16 would round.
        auto_dtypes=dict.fromkeys(("unet", "vae", "text_encoder", "text_encoder_2", "safety_checker"), PREFER_FP16),
    ),
    Family(
        ("StableDiffusion3",),
        "SD3Transformer2DModel",
        _TWO_TEXT_ENCODERS,
        "sd3:StableDiffusion3",
        optional_components=("text_encoder_3",),
    ),
    Family(("Flux",), "FluxTransformer2DModel", _TWO_TEXT_ENCODERS, "flux:Flux"),
    Family(("FluxKontext",), "FluxTransformer2DModel", _TWO_TEXT_ENCODERS, "flux:FluxKontext", takes_references=True),
    Family(
        ("QwenImage",),
        "QwenImageTransformer2DModel",
        _ONE_TEXT_ENCODER,
        "qwen_image:QwenImage",
        auto_dtypes=_OVERFLOWS_IN_FP16,
        unused_modules={"text_encoder": ("model.visual", "lm_head")},
    ),
    Family(
        ("QwenImageEdit", "QwenImageEditPlus"),
        "QwenImageTransformer2DModel",
        _ONE_TEXT_ENCODER,
        "qwen_image_edit:QwenImageEdit",
        auto_dtypes=_OVERFLOWS_IN_FP16,
        unused_modules={"text_encoder": ("lm_head",)},
        takes_references=True,
        has_vision_tower=True,
    ),
    Family(
        ("QwenImage21",),
        "QwenImage21Transformer2DModel",
        _ONE_TEXT_ENCODER,
        "qwen_image21:QwenImage21",
        auto_dtypes=_OVERFLOWS_IN_FP16,
        unused_modules={"text_encoder": ("model.language_model.norm", "lm_head")},
        takes_references=True,
        has_vision_tower=True,
    ),
    Family(
        ("Flux2Klein",),
        "Flux2Transformer2DModel",
        _ONE_TEXT_ENCODER,
        "flux2:Flux2Klein",
        auto_dtypes={"text_encoder": ONLY_BF16},
        unused_modules={"text_encoder": _list_unused_layers("model", 27, 36)},
        takes_references=True,
    ),
    Family(
        ("Flux2",),
        "Flux2Transformer2DModel",
        _ONE_TEXT_ENCODER,
        "flux2:Flux2Dev",
        auto_dtypes={"text_encoder": ONLY_BF16},
        unused_modules={"text_encoder": _list_unused_layers("model.language_model", 30, 40) + _UNUSED_MISTRAL_MODULES},
        takes_references=True,
    ),
    Family(
        ("Krea2",),
        "Krea2Transformer2DModel",
        _ONE_TEXT_ENCODER,
        "krea2:Krea2",
        auto_dtypes=_OVERFLOWS_IN_FP16,
        unused_modules={"text_encoder": ("visual",)},
    ),
    Family(
        ("ZImage",),
        "ZImageTransformer2DModel",
        _ONE_TEXT_ENCODER,
        "z_image:ZImage",
        auto_dtypes=_OVERFLOWS_IN_FP16,
    ),
)

# Older DiT checkpoints name the class that DiTTransformer2DModel was split from.
_RENAMED_CLASSES = {"Transformer2DModel": "DiTTransformer2DModel"}


def get_component_class(model_index: Config, name: str) -> str | None:
    """Return the class name that model_index.json declares for a component, or None if the component is absent."""
    _, class_name = model_index.get(name, (None, None))
    return _RENAMED_CLASSES.get(class_name, class_name)


def find_family(model_index: Config) -> Family:
    """Return the entry for a model_index.json. If that names no pipeline, its components alone decide."""
    pipeline = str(model_index.get("_class_name", ""))
    base_name = pipeline.removesuffix("Pipeline").removesuffix("Img2Img").removesuffix("Inpaint")
    missing: list[str] = []
    for family in FAMILIES:
        has_denoiser = get_component_class(model_index, family.denoiser_name) == family.denoiser_class
        if has_denoiser and (not pipeline or base_name in family.pipelines):
            missing = [name for name in family.components if not get_component_class(model_index, name)]
            if not missing:
                return family
    if missing:
        raise SetupError(f"model_index.json declares no {', '.join(missing)}; is it a refiner, or a denoiser alone?")
    denoiser = get_component_class(model_index, "transformer") or get_component_class(model_index, "unet")
    supported = ", ".join(dict.fromkeys(name for family in FAMILIES for name in family.pipelines))
    raise SetupError(f"{pipeline or 'a pipeline'} with denoiser {denoiser} is unsupported; supported: {supported}")
