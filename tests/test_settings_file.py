"""Model specs from the command line and the settings file."""

import pytest

from sigmaserve.config import DEFAULT_MODEL
from sigmaserve.settings_file import parse_sizes, resolve_model_specs, resolve_settings
from sigmaserve_models.spec import Lora, ModelSpec
from sigmaserve_models.utils.errors import SetupError


def test_tables_add_models_and_override_command_line_models(tmp_path):
    for name in ("base.safetensors", "ink.safetensors"):
        (tmp_path / name).touch()
    settings_path = tmp_path / "models.toml"
    settings_path.write_text('[second]\nsource = "org/model"\n[base]\nprediction = "v"\nloras = "ink.safetensors:0.5"')
    base = str(tmp_path / "base.safetensors")
    specs = resolve_model_specs([base], settings_path, ["other.safetensors"], safety_checker=False)
    loras = Lora(str(tmp_path / "ink.safetensors"), 0.5), Lora("other.safetensors")
    assert list(specs.items()) == [
        ("base", ModelSpec(base, loras=loras, prediction="v", safety_checker=False)),
        ("second", ModelSpec("org/model", safety_checker=False)),
    ]


def test_warmup_sizes_of_a_table_replace_those_of_the_command_line(tmp_path):
    (path := tmp_path / "models.toml").write_text(
        '[b]\nwarmup_sizes = ["512x768", "640 × 384"]\n[c]\nwarmup_sizes = []'
    )
    default_spec = ModelSpec("", warmup_sizes=parse_sizes("--warmup-size", ["8x16,24X8"]))
    specs, _ = resolve_settings(["a", "b", "c"], path, (), default_spec)
    assert [spec.warmup_sizes for spec in specs.values()] == [((8, 16), (24, 8)), ((512, 768), (640, 384)), ()]


def test_no_entries_select_default_model():
    assert resolve_model_specs([]) == {DEFAULT_MODEL: ModelSpec(DEFAULT_MODEL)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a", "Cannot read"),
        ("source = 'x'", "outside a table"),
        ("[a]\nsorce = 'x'", "`sorce`: not one of source, parts"),
        ("[sd1.5]\nsource = 'x'", "a name with a dot needs quotes"),
        ("[a]\nsource = 'x'\nprediction = 'w'", "`prediction`: Input should be 'epsilon'"),
        ("[a]\nsource = 'x'\nwarmup_sizes = '0x512'", "warmup_sizes has the invalid size 0x512; write WIDTHxHEIGHT"),
        ("[a]\nprediction = 'v'", "has no `source`"),
        ("[a]\nsource = 'x'\nSource = 'y'", "`Source` is set twice"),
        ("[a]\nsource = 'x'\n[A]\nprediction = 'v'", r"\[A\] occurs twice"),
        ("[a]\nloras = " + "[" * 5000, "nested too deeply"),
        ("[a]\nsource = 'x'\ndefaults" + ".a" * 1500 + " = 1", "`defaults`: nested too deeply"),
        ("a" + ".a" * 2001 + " = 1", "more than 2000 parts"),
        (f"[a]\nsource = '{'x' * 5000}'", r"\[a\] has the invalid path x+…: File name too long"),
        (f"[a]\nsource = 'x'\nloras = '{'x' * 300}:0.5'", "File name too long"),
        ("[a]\nsource = '~no-such-user/x'", "invalid path ~no-such-user/x"),
        ('[a]\nsource = "x\\u0000"', "invalid path x"),
        ('["a\\nb"]\nprediction = "v"', "has no `source`"),
        ("#" * 2**21, "exceeds 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_settings_file_raises_setup_error(tmp_path, text, message):
    (tmp_path / "models.toml").write_text(text)
    with pytest.raises(SetupError, match=message) as raised:
        resolve_model_specs([], tmp_path / "models.toml")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_and_choices_match_in_any_letter_case(tmp_path, encoding):
    text = '[BASE]\r\nDistillation = "Lightning"\rprediction = "\uff25DM-V"\nZero-Terminal-SNR = true\r\n'
    (tmp_path / "models.toml").write_bytes(text.encode(encoding))
    expected = ModelSpec("org/model", prediction="edm_v", zero_terminal_snr=True, distillation="lightning")
    assert resolve_model_specs(["Base=org/model"], tmp_path / "models.toml") == {"Base": expected}


def test_undeclared_encoding_is_rejected_with_line_number(tmp_path):
    (tmp_path / "models.toml").write_bytes("[a]\r\nsource = 'é'".encode("cp1252"))
    with pytest.raises(SetupError, match=r"Line 2 of .* is not UTF-8: it has the byte 0xe9"):
        resolve_model_specs([], tmp_path / "models.toml")


def test_overlong_command_line_path_raises_setup_error():
    with pytest.raises(SetupError, match="File name too long"):
        resolve_model_specs(["x" * 5000])


@pytest.mark.parametrize("loras", ["ink.safetensors:0.8", ["ink.safetensors:0.8"], (Lora("ink.safetensors", 0.8),)])
def test_model_spec_takes_loras_in_the_form_of_the_settings_file(loras):
    assert ModelSpec("model", loras=loras).loras == (Lora("ink.safetensors", 0.8),)
