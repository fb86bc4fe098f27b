import pytest

from sigmaserve_models.utils.named_files import CHECKPOINT_SUFFIXES, list_named_files, match_names

FILES = (
    "a.gguf",
    "a.safetensors",
    "Café v1.5.SAFETENSORS",
    "notes.txt",
    ".partial.safetensors",
    "styles/ink.safetensors",
    "styles/wash.safetensors",
    "old/wash.safetensors",
    "pipeline/model_index.json",
    "pipeline/unet/model.safetensors",
)


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    root = tmp_path_factory.mktemp("named")
    for name in FILES:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    (root / "styles/loop").symlink_to(root)
    (root / "dangling.safetensors").symlink_to(root / "missing")
    return list_named_files(root, CHECKPOINT_SUFFIXES, "model_index.json")


def test_listing(entries):
    assert set(entries) == {"a", "a.safetensors", "Café v1.5", "styles/ink", "styles/wash", "old/wash", "pipeline"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a", ["a"]),
        ("cafe\u0301 V1.5 ", ["Café v1.5"]),
        ("styles\\ink.safetensors", ["styles/ink"]),
        ("INK", ["styles/ink"]),
        ("wash", ["old/wash", "styles/wash"]),
        ("styles/../a", []),
        ("", []),
    ],
)
def test_match_names(entries, name, expected):
    assert match_names(name, entries) == expected
