"""Builds the `ModelSpec` of each served model from the command line and the tables of a `--settings` file."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError, field_validator

from sigmaserve.config import DEFAULT_MODEL, split_list
from sigmaserve.errors import sanitize_text
from sigmaserve_models.spec import Distillation, Lora, ModelSpec, Prediction, Quantization
from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.named_files import CHECKPOINT_SUFFIXES, list_models
from sigmaserve_models.utils.text import TextDecodeError, read_text

_MAX_FILE_BYTES = 2**20
_MAX_KEY_DEPTH = 2000  # tomllib's time and memory are quadratic in the parts of a dotted key.


class _ModelTable(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str | None = None
    parts: str | None = None
    loras: list[str] | str = []
    prediction: Prediction | None = None
    zero_terminal_snr: bool | None = None
    distillation: Distillation | None = None
    safety_checker: bool = True
    defaults: dict[str, JsonValue] = {}
    vae: str | None = None
    text_encoders: list[str] | str = []
    quantization: Quantization | None = None
    warmup_sizes: list[str] | str | None = None

    @field_validator("prediction", "distillation", "quantization", mode="before")
    @classmethod
    def _normalize_choice(cls, value: object) -> object:
        return _normalize_name(value) if isinstance(value, str) else value

    def to_spec(self, source: str, default_spec: ModelSpec) -> ModelSpec:
        sizes = (
            default_spec.warmup_sizes if self.warmup_sizes is None else parse_sizes("warmup_sizes", self.warmup_sizes)
        )
        return ModelSpec(
            source,
            loras=tuple(map(Lora.parse, self.loras)),
            text_encoders=tuple(self.text_encoders),
            safety_checker=self.safety_checker and default_spec.safety_checker,
            quantization=self.quantization or default_spec.quantization,
            warmup_sizes=sizes,
            **self.model_dump(include={"parts", "prediction", "zero_terminal_snr", "distillation", "defaults", "vae"}),
        )


def resolve_model_specs(
    entries: Sequence[str],
    settings_path: Path | None = None,
    loras: Sequence[str] = (),
    safety_checker: bool = True,
    quantization: Quantization = "none",
) -> dict[str, ModelSpec]:
    """Return the specs by served name: first the command line's `entries`, then the file's.

    `loras` are added to the first model. `safety_checker=False` disables the safety checker of every model, and
    `quantization` applies to those whose table sets none.
    """
    default_spec = ModelSpec("", safety_checker=safety_checker, quantization=quantization)
    return resolve_settings(entries, settings_path, loras, default_spec)[0]


def resolve_settings(
    entries: Sequence[str],
    settings_path: Path | None,
    loras: Sequence[str],
    default_spec: ModelSpec,
    model_dir: Path | None = None,
) -> tuple[dict[str, ModelSpec], dict[str, ModelSpec]]:
    """Return `ServerConfig.models` and `ServerConfig.model_settings`. With `model_dir`, there is no default model."""
    sources = [parse_model_entry(entry) for entry in entries]
    tables = _read_tables(settings_path) if settings_path else {}
    sources += [(name, table.source) for name, table in tables.values() if table.source]
    if not (sources or model_dir):
        sources = [(DEFAULT_MODEL, DEFAULT_MODEL)]
    if loras and not sources:
        raise SetupError("--lora needs a MODEL to merge into; for the models in --model-dir, use --lora-dir")
    specs: dict[str, ModelSpec] = {}
    for name, source in sources:
        if name.casefold() in map(str.casefold, specs):
            raise SetupError(f"Two models are named {sanitize_text(name)}; rename one with NAME=MODEL")
        spec = tables.pop(name.casefold(), (name, _ModelTable()))[1].to_spec(source, default_spec)
        specs[name] = spec if specs else replace(spec, loras=(*spec.loras, *map(Lora.parse, loras)))

    # A misspelled table would silently leave its model with the wrong settings.
    directory_names = list(list_models(model_dir)) if model_dir else []
    if unmatched := tables.keys() - set(map(str.casefold, directory_names)):
        header, served = sanitize_text(tables[min(unmatched)][0]), ", ".join(map(sanitize_text, specs))
        candidates = f"({served}) and none in --model-dir" if model_dir else f"({served})"
        raise SetupError(f"[{header}] in {settings_path} has no `source` and matches no served model {candidates}")
    return specs, {name: table.to_spec("", default_spec) for name, (_, table) in tables.items()}


def find_model_spec(entry: str, settings_path: Path | None, default_spec: ModelSpec) -> ModelSpec:
    """Return the spec of one model, or of the table that `entry` names. The file's other tables are ignored."""
    name, source = parse_model_entry(entry)
    _, table = (_read_tables(settings_path) if settings_path else {}).get(name.casefold(), (name, _ModelTable()))
    return table.to_spec(table.source or source, default_spec)


def parse_model_entry(entry: str) -> tuple[str, str]:
    """Return the name and source of `MODEL` or `NAME=MODEL`. A path is named by its last component, never in full."""
    if _check_path_exists(entry):
        path = Path(entry).expanduser().absolute()
        return path.stem if path.suffix.lower() in CHECKPOINT_SUFFIXES else path.name, entry
    match = re.fullmatch(r"([^=]+)=(.+)", entry)
    return (match[1], match[2]) if match else (entry, entry)


def parse_sizes(option: str, values: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """Return the width and height of each WxH in `values`, which may be comma-separated."""
    sizes = []
    for text in split_list(values if isinstance(values, str) else ",".join(values)):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,5})\s*[xX×]\s*([1-9][0-9]{0,5})", text)):
            raise SetupError(f"{option} has the invalid size {sanitize_text(text)}; write WIDTHxHEIGHT, as in 512x768")
        sizes.append((int(match[1]), int(match[2])))
    return tuple(sizes)


def read_toml(path: Path) -> dict[str, object]:
    try:
        text = re.sub(r"\r\n?", "\n", read_text(path.expanduser(), _MAX_FILE_BYTES))
        if any(part.count(".") > _MAX_KEY_DEPTH for part in re.split(r"[\n,]", text)):
            raise ValueError(f"a key is nested too deeply, with more than {_MAX_KEY_DEPTH} parts")
        return tomllib.loads(text)
    except TextDecodeError as error:
        raise SetupError(f"{error}. Save the file as UTF-8") from None
    except RecursionError:
        raise SetupError(f"Cannot read {path} as TOML: its arrays or tables are nested too deeply") from None
    except ValueError as error:
        raise SetupError(f"Cannot read {path} as TOML: {error}") from None


def _check_path_exists(path: str, context: str = "The model") -> bool:
    """Raise SetupError, with `context` as its subject, if the operating system rejects `path` itself."""
    try:
        Path(path).expanduser().stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, RuntimeError, ValueError) as error:  # The last two are an unknown ~user and a null character.
        reason = error.strerror if isinstance(error, OSError) else error
        raise SetupError(f"{context} has the invalid path {sanitize_text(path)}: {reason}") from None
    return True


def _normalize_name(name: str) -> str:
    return re.sub(r"[-\s]", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _read_tables(path: Path) -> dict[str, tuple[str, _ModelTable]]:
    """Return each table's name and contents, by its case-folded name."""
    _check_path_exists(str(path), "--settings")
    tables = {}
    for name, entries in read_toml(path).items():
        if name.casefold() in tables:
            raise SetupError(f"In {path}, [{sanitize_text(name)}] occurs twice, in different letter cases")
        tables[name.casefold()] = name, _parse_table(path, sanitize_text(name), entries)
    return tables


def _parse_table(path: Path, name: str, entries: object) -> _ModelTable:
    if not isinstance(entries, dict):
        raise SetupError(f"In {path}, `{name}` is outside a table; put it under a header such as [my-model]")
    context = f"In {path}, [{name}]"
    fields = {}
    for key, value in entries.items():
        if _normalize_name(key) in fields:
            raise SetupError(f"{context} `{sanitize_text(key)}` is set twice, in different spellings")
        fields[_normalize_name(key)] = value
    try:
        table = _ModelTable.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = {
            "extra_forbidden": f"not one of {', '.join(_ModelTable.model_fields)} (a name with a dot needs quotes)",
            "recursion_depth_exceeded": "nested too deeply",
        }.get(detail["type"], detail["msg"])
        raise SetupError(f"{context} `{sanitize_text(str(detail['loc'][0]))}`: {reason}") from None

    def resolve_path(value: str) -> str:
        """Resolve `value` relative to the settings file. If no such file exists, it may be a Hugging Face id."""
        file = Lora.parse(value).file
        _check_path_exists(file, context)
        directory = path.expanduser().parent
        return str(directory / value) if _check_path_exists(str(directory / file), context) else value

    table.source, table.parts, table.vae = (v and resolve_path(v) for v in (table.source, table.parts, table.vae))
    table.loras, table.text_encoders = (
        list(map(resolve_path, [files] if isinstance(files, str) else files))
        for files in (table.loras, table.text_encoders)
    )
    return table
