"""The parsers that `benchmarks.fuzz` runs, each with its documented exception and its seed corpus."""

import contextlib
import io
import json
import math
import shutil
import struct
import tempfile
import zipfile
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from PIL import ExifTags, Image, ImageCms
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from sigmaserve.api.form import parse_form
from sigmaserve.api.responses import JsonChunks
from sigmaserve.api.routes.generate import _negotiate_media_type
from sigmaserve.api.routes.openai_schemas import OpenAiOptions, parse_openai_form, parse_openai_json
from sigmaserve.bulk.config import BulkConfig, parse_seeds
from sigmaserve.bulk.manifest import Manifest
from sigmaserve.bulk.output_directory import MANIFEST_FILENAME, OutputDirectory
from sigmaserve.bulk.prompts import read_prompts
from sigmaserve.config import Limits, ServerConfig
from sigmaserve.errors import ApiError
from sigmaserve.protocol import BatchProfile, ServedModel
from sigmaserve.service.adapters.files import copy_adapter, read_source
from sigmaserve.service.adapters.loras import LORA
from sigmaserve.service.inputs.inversion import process_inversion
from sigmaserve.service.inputs.lora_syntax import extract_tags
from sigmaserve.service.inputs.model_defaults import parse_model_defaults
from sigmaserve.service.inputs.noise import read_noise, serialize_noise
from sigmaserve.service.inputs.parser import parse_json
from sigmaserve.service.inputs.processor import ProcessedRequest, process_request
from sigmaserve.service.inputs.schemas import EXAMPLES, GenerateRequest, PinnedControlNet, PinnedLora
from sigmaserve.service.outputs.metadata import build_metadata, read_metadata
from sigmaserve.settings_file import resolve_model_specs
from sigmaserve_models.info import ModelInfo, PromptLimit
from sigmaserve_models.loader.trained import Header, NoiseConfig, read_header
from sigmaserve_models.references import ReferenceRule
from sigmaserve_models.sampling.plan import BUNDLED_PLAN_DIRECTORY, find_plans
from sigmaserve_models.sampling.preconditioning import PURE_NOISE_SIGMA, Preconditioner
from sigmaserve_models.sampling.samplers import SAMPLER_OPTIONS
from sigmaserve_models.sampling.schedules import SCHEDULE_OPTIONS
from sigmaserve_models.training.data.archive import open_archive
from sigmaserve_models.utils import images
from sigmaserve_models.utils.errors import SetupError
from testing.images import HEIC_PATH, encode_png_chunk, image_to_base64, image_to_bytes, make_smooth_image

_MAX_DECODED_PIXELS = 2**20  # Larger images take the same code paths, and seconds each.
_IMAGE = make_smooth_image(8, 8)
_NOISE = serialize_noise(np.ones((3, 8, 8), np.float32))
_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
_STORED_METADATA = b'{"sigmaserve":1,"parameters":{"seed":7}}'
_PNG_CHUNK_TYPES = b"eXIf iCCP cICP gAMA cHRM sRGB tEXt zTXt iTXt pHYs tRNS acTL fcTL".split()
_JPEG_MARKERS = (0xE0, 0xE1, 0xE2, 0xED, 0xEE, 0xFE)
_NPY_MAGIC = b"\x93NUMPY"
_PROMPT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_MANIFEST = Manifest(model="m", settings={"format": "png", "steps": 4}, prompts={1: "a"}, row_settings={1: {"eta": 1}})

# The dictionary of all targets.
TOKENS = [
    *(f'"{name}": '.encode() for name in GenerateRequest.model_fields | OpenAiOptions.model_fields),
    *(f'"{name}"'.encode() for name in (*SAMPLER_OPTIONS, *SCHEDULE_OPTIONS)),
    *b"null true NaN Infinity 1e308 1e-320 -1 4294967296 9223372036854775807 \\ud800 \\u0000 [] {} ~ \xff\xfe".split(),
]


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    documented_errors: tuple[type[Exception], ...]
    build_seeds: Callable[[], Iterable[bytes]]

    def run(self, data: bytes) -> None:
        with contextlib.suppress(*self.documented_errors):
            self.parse(data)


@cache
def _get_scratch_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="sigmaserve-fuzz-")


def _write_file(name: str, data: bytes) -> Path:
    """Each name has its own directory."""
    path = Path(_get_scratch_directory().name, name, name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


@cache
def _get_models() -> dict[str, ServedModel]:
    tokenizer = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = Whitespace()
    discrete = Preconditioner.from_alphas_cumprod("epsilon", np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)))
    text_fields = {"prompt_limits": (PromptLimit(20, tokenizer.to_str()),), "latent_channels": 4, "latent_stride": 2}
    edit_fields = {"max_reference_images": 2, "reference_rule": ReferenceRule(2, 64), "accepts_controlnets": True}
    variants = {
        "plain": (discrete, {}),
        "edm": (Preconditioner("edm", 0.002, 80), {"channels": 1}),
        "flow": (Preconditioner("flow", 0.003, PURE_NOISE_SIGMA, flow_shift=3), {"channels": 4}),
        "pets": (discrete, {"labels": ("tabby, tabby cat", "dog"), "guidance_mode": "cfg"}),
        "text": (discrete, text_fields | {"guidance_mode": "cfg"}),
        "edit": (discrete, text_fields | edit_fields | {"supports_prompt_weights": True, "max_clip_skip": 2}),
    }
    profile = BatchProfile(2, 2, 0.01)
    return {
        name: ServedModel(ModelInfo(name, "hash", preconditioner, 8, 8, 2, **fields), "torch", "fp32", profile)
        for name, (preconditioner, fields) in variants.items()
    }


def _serialize_request(processed: ProcessedRequest) -> None:
    list(JsonChunks(processed.describe()))
    build_metadata(processed, 0)


def _pin_adapters(request: GenerateRequest) -> GenerateRequest:
    """Replace `AdapterStore.acquire`, as if every name existed."""
    prompt, tags = extract_tags(request.prompt) if request.prompt else (request.prompt, [])
    loras = [PinnedLora(**dict(lora), sha256="hash", path="unused") for lora in (*(request.loras or ()), *tags)]
    controlnets = [PinnedControlNet(**dict(entry), sha256="hash", path="unused") for entry in request.controlnets or ()]
    return request.model_copy(update={"prompt": prompt, "loras": loras or None, "controlnets": controlnets or None})


def _parse_request(data: bytes) -> None:
    request = _pin_adapters(parse_json(data))
    _serialize_request(process_request(request, _get_models(), Limits(), "id"))
    process_inversion(request, _get_models(), Limits(), "id")


def _build_request_seeds() -> Iterable[bytes]:
    image = image_to_base64(_IMAGE)
    bodies = [
        *EXAMPLES.values(),
        *({"model": name, "image": image, "steps": 3, "width": 8} for name in _get_models()),
        *({"model": "flow", "sampler": name, "steps": 3} for name in SAMPLER_OPTIONS),
        *({"model": "edm", "schedule": name, "sigma_min": 0.1, "sigma_max": 9.5} for name in SCHEDULE_OPTIONS),
        {"model": "pets", "class_label": "tabby", "cfg_scale": 2.5, "sampler": "DPM++ 2M Karras", "rho": 7.5},
        {"model": "text", "prompt": "a fox", "negative_prompt": "é", "guidance": 3, "metadata": "all"},
        {"model": "text", "prompt": "a <lora:a:0.5> fox <lyco:b>", "loras": [{"name": "c", "scale": -1.5}]},
        {"image": image, "mask": image_to_base64(_IMAGE.convert("L")), "strength": 0.5, "format": "jpeg"},
        {"model": "edit", "reference_images": [image, image], "height": 8, "seed": -1, "scheduler": "karras"},
        {"model": "edit", "controlnets": [{"name": "a", "image": image, "scale": 0.5, "end": 0.9, "mode": 1}]},
        {"model": "edit", "prompt": "(a:1.2) [b] BREAK c", "prompt_syntax": "a1111", "clip_skip": 2},
        {"noise": b64encode(_NOISE).decode(), "blend_seed": 1, "blend": 0.5, "timeout": 1.5},
        {"s_churn": 1.5, "s_tmin": 0.1, "s_tmax": 9.5, "s_noise": 1.5, "log_mean": -1.5, "log_std": 1.5},
    ]
    return (json.dumps(body).encode() for body in bodies)


def _process_openai_request(request: GenerateRequest, options: OpenAiOptions) -> None:
    process = partial(options.process_request, use_alpha_mask=True, use_references=request.image is not None)
    _serialize_request(process(_pin_adapters(request), _get_models(), Limits(), "id"))


def _build_openai_seeds() -> Iterable[bytes]:
    reference = {"image_url": f"data:image/png;base64,{image_to_base64(Image.new('RGBA', (2, 2)))}"}
    bodies = [
        {"model": "dall-e-3", "prompt": "a", "size": "8x16", "quality": "hd", "user": "u", "store": False},
        {"model": "pets", "prompt": "dog", "output_format": "webp", "output_compression": 40, "partial_images": 2},
        {"model": "edit", "prompt": "a", "images": [reference, reference], "mask": reference},
        {"model": "flow", "background": "transparent", "images": [reference], "mask": reference, "stream": True},
    ]
    return (json.dumps(body).encode() for body in bodies)


def _parse_openai_form(data: bytes) -> None:
    """The first line is the Content-Type header."""
    content_type, _, body = data.partition(b"\n")
    chunks = body[: len(body) // 2], body[len(body) // 2 :]
    _process_openai_request(*parse_openai_form(parse_form(content_type.decode("latin-1"), chunks)))


def _build_form_seeds() -> Iterable[bytes]:
    file = b'image[]"; filename="a.png"\r\nContent-Type: image/png', image_to_bytes(Image.new("RGBA", (2, 2)))
    reference = b'images[][image_url]"', b"data:;base64," + b64encode(file[1])
    encoded = b'prompt"\r\nContent-Transfer-Encoding: base64', b"YQ=="
    for parts in ([file, (b'size"', b"8x8"), encoded], [reference, (b'sigmas[]"', b"5"), (b'sigmas[]"', b"1")]):
        body = b"".join(b'--b\r\nContent-Disposition: form-data; name="%b\r\n\r\n%b\r\n' % part for part in parts)
        yield b"multipart/form-data; boundary=b\n" + body + b"--b--\r\n"


def _parse_accept(data: bytes) -> None:
    for fields in (GenerateRequest(), GenerateRequest(format="webp"), GenerateRequest(n=2)):
        _negotiate_media_type(data.decode("latin-1"), fields)


def _parse_prompts(data: bytes) -> None:
    for suffix in _PROMPT_SUFFIXES:
        with contextlib.suppress(SetupError):
            read_prompts(_write_file(f"prompts{suffix}", data))


_PROMPT_SEEDS = [
    b'a fox\n\n"a cat, asleep"\n',
    b'Title\r\n\r\nprompt,negative,width,steps,note\r\n"a ""red""\nfox",blurry,512,4,x\r\n',
    b'prompt,loras\na fox <lora:a:1>,"b:0,5, c"\na cat,"[{""name"": ""b""}]"\n',
    b"sep=;\ncaption;guidance;image;sigmas\na fox;7,5;a.png;[5, 1]\n",
    "prompt\tsampler\tclip\né\tEuler a\tTRUE\n".encode("utf-16"),
    b'{"prompt": "a fox", "steps": 4, "sigmas": [5, 1]}\n{"text": "a cat", "height": null}\n"a dog"\n',
]


def _parse_settings(data: bytes) -> None:
    parse_model_defaults(ServerConfig(resolve_model_specs(["base=org/base"], _write_file("models.toml", data))))


_SETTINGS_SEEDS = [
    b'[base]\nprediction = "v"\nzero_terminal_snr = true\nloras = "a.safetensors:0.5"\ndefaults = { steps = 4 }\n',
    b'["a.b"]\nsource = "~/a"\nparts = "b"\nloras = ["c"]\ndistillation = "LCM"\n["a.b".defaults]\nsigmas = [5, 1.5]\n',
]


def _decode_image(data: bytes) -> None:
    if math.prod(images.read_image_size(data)) <= _MAX_DECODED_PIXELS:
        for mode in images.MODES.values():
            images.read_image(data, mode).resize((4, 4), Image.Resampling.LANCZOS)
        read_metadata(data)
        images.read_alpha_mask(data)
        images.read_mask(data)


def _encode_exif() -> bytes:
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.ImageDescription: _STORED_METADATA.decode()})
    return exif.tobytes()


def _build_image_seeds() -> Iterable[bytes]:
    for image_format in ("png", "jpeg", "webp", "avif", "gif", "bmp", "tiff"):
        yield image_to_bytes(_IMAGE, image_format)
        yield image_to_bytes(_IMAGE, image_format, exif=_encode_exif(), icc_profile=_PROFILE)
    yield from (image_to_bytes(_IMAGE.convert(mode), "tiff") for mode in ("1", "P", "PA", "I", "F", "CMYK", "LAB"))
    yield from (image_to_bytes(_IMAGE.convert(mode), transparency=0) for mode in ("1", "L", "P", "I;16"))
    yield from (image_to_bytes(_IMAGE, "tiff", compression=name) for name in ("tiff_lzw", "jpeg"))
    yield HEIC_PATH.read_bytes()
    yield image_to_bytes(_IMAGE.convert("LA"), "tiff", big_tiff=True)
    yield image_to_bytes(_IMAGE.convert("RGBA"), save_all=True, append_images=[_IMAGE.rotate(9)], default_image=True)


def _decode_image_with_metadata(data: bytes) -> None:
    """Embed `data[1:]` as the kind of metadata that `data[0]` selects. The pixels are whole, so no error is allowed."""
    kind, body = int.from_bytes(data[:1]) % (len(_PNG_CHUNK_TYPES) + len(_JPEG_MARKERS)), data[1:]
    if kind < len(_PNG_CHUNK_TYPES):
        file, offset, chunk = image_to_bytes(_IMAGE), 33, encode_png_chunk(_PNG_CHUNK_TYPES[kind], body)
    else:
        header = struct.pack(">BBH", 0xFF, _JPEG_MARKERS[kind - len(_PNG_CHUNK_TYPES)], len(body) + 2)
        file, offset, chunk = image_to_bytes(_IMAGE, "jpeg"), 2, header + body
    file = file[:offset] + chunk + file[offset:]
    images.read_image(file, "RGBA")
    read_metadata(file)


def _build_metadata_seeds() -> Iterable[bytes]:
    exif = _encode_exif()
    bodies = [
        *(exif[6:], b"name\0\0" + zlib.compress(_PROFILE), bytes([12, 13, 0, 1]), struct.pack(">I", 100_000)),
        struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000),
        *(b"\0", b"sigmaserve\0" + _STORED_METADATA),
        b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n0\n" + exif.hex().encode()),
        b'XML:com.adobe.xmp\0\0\0\0\0tiff:Orientation="6"',
        *(bytes(9), bytes(6), bytes(8), bytes(26), b"JFIF\0\1\1" + bytes(7), exif, b"ICC_PROFILE\0\1\1" + _PROFILE),
        *(b"Photoshop 3.0\x008BIM", b"Adobe\0\x64" + bytes(4) + b"\1", b"comment"),
    ]
    return (bytes([kind]) + body for kind, body in enumerate(bodies))


def _read_archive(data: bytes) -> None:
    """Concatenated .npy files are zipped first, since a checksum would reject every mutation inside an archive."""
    if data.startswith(_NPY_MAGIC):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, member in zip("xyz", data.split(_NPY_MAGIC)[1:], strict=False):
                archive.writestr(f"{name}.npy", _NPY_MAGIC + member)
        data = buffer.getvalue()
    for classes in (False, True):
        for entry in open_archive(_write_file("images.npz", data), classes=classes).iter_entries():
            entry.decode_image("RGB")


def _build_archive_seeds() -> Iterable[bytes]:
    for shape, labels in (((2, 2, 2, 3), [0, 1]), ((2, 4, 1, 5), ["a", "b"]), ((2, 2, 2), [[0.5], [1]])):
        for save in (np.savez, np.savez_compressed):
            save(buffer := io.BytesIO(), x=np.zeros(shape, np.uint8), y=labels)
            yield buffer.getvalue()
        with zipfile.ZipFile(buffer) as archive:
            yield archive.read("x.npy") + archive.read("y.npy")


def _parse_seeds(data: bytes) -> None:
    BulkConfig({}, parse_seeds(data.decode(errors="surrogateescape")), Path("unused"))


def _read_plan(data: bytes) -> None:
    find_plans([_write_file("plan.json", data).parent], {"plain": _get_models()["plain"].info})


def _read_manifest(data: bytes) -> None:
    directory = _write_file(MANIFEST_FILENAME, data).parent
    (directory / "images").mkdir(exist_ok=True)
    (directory / "images/1-0.png").write_bytes(b"image")
    OutputDirectory(directory).start_run(_MANIFEST)


def _copy_lora(data: bytes) -> None:
    source = _write_file("lora.safetensors", data)
    shutil.rmtree(directory := source.with_name("copy"), ignore_errors=True)
    copy_adapter(read_source(LORA, "lora", source), directory)


def _read_trained_header(data: bytes) -> None:
    file = safetensors.numpy.save({}, {"sigmaserve": data.decode(errors="replace")})
    read_header(_write_file("model.safetensors", file))


def _build_header_seeds() -> Iterable[bytes]:
    noise = NoiseConfig(prediction="edm", sigma_min=0.002, sigma_max=80, sigma_data=0.5)
    return [Header(unet={"in_channels": 3}, noise=noise, labels=["a"]).model_dump_json().encode()]


TARGETS = {
    "image": Target(_decode_image, (images.InvalidImageError,), _build_image_seeds),
    "image_metadata": Target(_decode_image_with_metadata, (), _build_metadata_seeds),
    "request": Target(_parse_request, (ApiError,), _build_request_seeds),
    "prompts": Target(_parse_prompts, (), lambda: _PROMPT_SEEDS),
    "settings": Target(_parse_settings, (SetupError,), lambda: _SETTINGS_SEEDS),
    "openai": Target(lambda data: _process_openai_request(*parse_openai_json(data)), (ApiError,), _build_openai_seeds),
    "form": Target(_parse_openai_form, (ApiError,), _build_form_seeds),
    "noise": Target(read_noise, (ApiError,), lambda: [_NOISE]),
    "archive": Target(_read_archive, (SetupError,), _build_archive_seeds),
    "accept": Target(_parse_accept, (ApiError,), lambda: [b"image/png;q=0.5, image/*, */*; q=0.1, application/json"]),
    "seeds": Target(_parse_seeds, (SetupError,), lambda: [b"0-99, 500 7..9", b"4294967296,0"]),
    "plan": Target(_read_plan, (), lambda: [path.read_bytes() for path in BUNDLED_PLAN_DIRECTORY.glob("*-4-*.json")]),
    "manifest": Target(_read_manifest, (SetupError,), lambda: [_MANIFEST.model_dump_json().encode()]),
    "lora_header": Target(_copy_lora, (ApiError,), lambda: [_NOISE]),
    "trained_header": Target(_read_trained_header, (SetupError,), _build_header_seeds),
}
