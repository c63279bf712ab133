"""The tiny network's images as files, and that network as flags."""

import tiny
from PIL import Image

MODEL = ["--model", f"{tiny.__file__}:TinyNet", "--weights", str(tiny.ORACLES / "model.safetensors"), "--mean", "0"]


def save_picture(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path, "PNG")


def dark_images():
    return tiny.stream_data()[0][30:].flatten(0, 1)


def write_frames(folder, numbers):
    images = dark_images()
    for number in numbers:
        save_picture(images[number], folder / f"frame{number}.png")
    return folder


def write_classes(folder, count=200):
    """The source data as class folders, a to e."""
    images, labels = tiny.source_data()
    for number in range(count):
        save_picture(images[number], folder / "abcde"[labels[number]] / f"{number}.png")
    return folder
