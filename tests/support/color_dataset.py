"""A training dataset with two classes, each a solid color."""

from PIL import Image

COLORS = {"blue": (30, 60, 210), "red": (220, 40, 30)}


def save_color_dataset(directory):
    """Write 150 images for each class, and return `directory`."""
    for name, color in COLORS.items():
        (directory / name).mkdir()
        for index in range(150):
            Image.new("RGB", (16, 16), color).save(directory / f"{name}/{index}.png")
    return directory
