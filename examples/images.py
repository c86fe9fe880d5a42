"""The labelled images that the vision example trains on."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

RESAMPLING = Image.Resampling.BICUBIC


class Images(NamedTuple):
    pixels: np.ndarray  # uint8, of shape (images, size, size, 3).
    labels: np.ndarray


class Dataset(NamedTuple):
    classes: list[str]
    train: Images
    held_out: Images


def read_folder(folder: Path, size: int) -> Dataset:
    """Reads a folder that has a subfolder of images for each class. Exits if it cannot."""
    try:
        classes = {path.name: _entries(path) for path in _entries(folder) if path.is_dir()}
    except OSError as error:
        problem = f"cannot read {error.filename}: {error.strerror}"
        raise SystemExit(f"error: {problem}. Check --images.") from None
    layout = "Give --images a folder with a subfolder of images for each class."
    if len(classes) < 2:
        raise SystemExit(f"error: {folder} has fewer than two subfolders. {layout}")
    files = [path for paths in classes.values() for path in paths]
    if nested := [path for path in files if path.is_dir()]:  # Else "train" would be a class.
        raise SystemExit(f"error: {nested[0]} is a folder, not an image. {layout}")
    suffixes = {key for key, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    skipped = [path for path in files if path.suffix.lower() not in suffixes]
    skipped += [path for path in _entries(folder) if not path.is_dir()]
    if skipped:
        print(f"files skipped, as not images of a class: {len(skipped)}, such as {skipped[0]}")
    return _split(
        {
            name: [_read(path, size) for path in paths if path.suffix.lower() in suffixes]
            for name, paths in classes.items()
        }
    )


def digits(size: int) -> Dataset:
    """Returns the 1797 handwritten digits that ship in scikit-learn.

    They are from E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", in the
    UCI Machine Learning Repository.
    """
    from sklearn.datasets import load_digits

    data = load_digits()
    grey = (255 - data.images * 255 / 16).astype(np.uint8)
    return _split(
        {
            str(digit): [_resized(Image.fromarray(x), size) for x in grey[data.target == digit]]
            for digit in range(10)
        }
    )


def _entries(folder: Path) -> list[Path]:
    """Lists a folder, without what operating systems and notebooks hide in it."""
    hidden = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))


def _read(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            image = ImageOps.exif_transpose(image)  # Cameras store a rotation beside the pixels.
    except Exception as error:  # Each decoder has errors of its own.
        raise SystemExit(f"error: cannot read {path} ({error!r:.60}). Remove it.") from None
    # Pillow's own conversion would clip all values above 255 to white.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise SystemExit(f"error: {path} has 32-bit pixels, of unknown range. Save it as a PNG.")
    return _resized(image, size)


def _resized(image: Image.Image, size: int) -> np.ndarray:
    """Returns the image as a square in RGB. Transparent parts become white."""
    white = Image.new("RGBA", image.size, "white")
    opaque = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return np.asarray(opaque.resize((size, size), RESAMPLING))


def _split(classes: dict[str, list[np.ndarray]]) -> Dataset:
    """Holds out every fifth image of each class, and at least one."""
    train, held_out = [], []
    for label, (name, images) in enumerate(classes.items()):
        # A copy of an image would leak from training into the held-out part.
        distinct = {x.tobytes(): x for x in images}.values()
        if len(distinct) < 2:
            raise SystemExit(
                f"error: the class {name!r} needs two different images, and has {len(distinct)}. "
                "Add some, or remove its folder."
            )
        for index, x in enumerate(distinct):
            (held_out if index % 5 == 1 else train).append((x, label))
    return Dataset(list(classes), _stacked(train), _stacked(held_out))


def _stacked(pairs: Iterable[tuple[np.ndarray, int]]) -> Images:
    pixels, labels = zip(*pairs, strict=True)
    return Images(np.stack(pixels), np.array(labels, np.int32))
