"""The vision example's files and arguments. Its model needs PyTorch, which the tests lack."""

import shutil

import finetune_vision
import images
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def folder(tmp_path):
    """Two classes of seven plain images. An image's red value is its class's number times 100."""
    for label, name in enumerate(["cat", "über dog"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(7):
            Image.new("RGB", (5 + i, 9), (100 * label, i, 0)).save(
                tmp_path / "photos" / name / f"{i}.png"
            )
    return tmp_path / "photos"


def test_each_subfolder_is_a_class_and_copies_count_once(folder):
    shutil.copy(folder / "cat/1.png", folder / "cat/1 (copy).png")
    classes, train, held_out = images.read_folder(folder, 4)
    assert classes == ["cat", "über dog"]
    assert train.pixels.shape == (10, 4, 4, 3)
    assert held_out.pixels[:, 0, 0, 1].tolist() == [1, 6, 1, 6]
    assert train.pixels[:, 0, 0, 1].tolist() == [0, 2, 3, 4, 5] * 2
    for part in train, held_out:
        assert (part.pixels[:, 0, 0, 0] == 100 * part.labels).all()


def test_hidden_files_are_ignored_and_other_files_are_reported(folder, capsys):
    for name in "__MACOSX", ".ipynb_checkpoints", "cat/.ipynb_checkpoints":
        (folder / name).mkdir()
    for name in ".DS_Store", "cat/._0.png", "cat/Thumbs.db", "cat/notes.pdf", "labels.csv":
        (folder / name).write_text("no image")
    assert len(images.read_folder(folder, 4).train.labels) == 10
    assert f"2, such as {folder / 'cat/notes.pdf'}" in capsys.readouterr().out


GREY = np.array([[0, 128], [200, 255]], np.uint8)
TURNED = Image.Exif()
TURNED[0x0112] = 6  # To be shown a quarter turn clockwise.


@pytest.mark.parametrize(
    "name, image, options",
    [
        ("grey.PNG", Image.fromarray(GREY), {}),
        ("16 bits.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}),
        ("palette.gif", Image.fromarray(GREY).convert("P"), {}),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK"), {}),
        ("transparent.png", Image.fromarray(np.dstack([0 * GREY, 255 - GREY])), {}),
        ("turned.JPG", Image.fromarray(np.rot90(GREY)), {"exif": TURNED, "quality": 100}),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(folder, name, image, options):
    image.save(folder / "cat" / f"!{name}", **options)
    first = images.read_folder(folder, 2).train.pixels[0]
    assert np.abs(first.astype(int) - GREY[..., None]).max() <= ("quality" in options)


def cut(folder):
    (folder / "cat/3.png").write_bytes((folder / "cat/3.png").read_bytes()[:45])


def nest(folder):
    shutil.copytree(folder, folder.with_name("train"))
    shutil.rmtree(folder)
    for name in "train", "test":
        shutil.copytree(folder.with_name("train"), folder / name)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (shutil.rmtree, "Check --images"),
        (lambda folder: shutil.rmtree(folder / "cat"), "fewer than two subfolders"),
        (lambda folder: (folder / "bird").mkdir(), "'bird' needs two different images"),
        (lambda folder: Image.new("F", (2, 2)).save(folder / "cat/x.tif"), "32-bit pixels"),
        (lambda folder: (folder / "cat/x.jpg").write_text("<html>"), "cannot read .*x.jpg"),
        (cut, "cannot read .*3.png"),
        (nest, "cat is a folder"),
    ],
)
def test_a_bad_folder_gets_one_line(call, folder, spoil, message):
    spoil(folder)
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        call(finetune_vision, "--images", folder)


@pytest.mark.parametrize(
    "args, message",
    [
        ("--output .", "exists"),
        ("--rate nan", "--rate must be above 0"),
        ("--batch 0", "must be 1 or more"),
        ("--policy float32 mixed_bfloat", "mixed_bfloat16"),
    ],
)
def test_bad_arguments_are_refused(call, capsys, args, message):
    with pytest.raises(SystemExit) as stop:
        call(finetune_vision, *args.split())
    assert message in f"{stop.value}{capsys.readouterr().err}"


@pytest.mark.parametrize("batch", [2, 5, 16])
def test_accuracy_counts_each_image_once(batch):
    data = images.Images(np.eye(2)[[0, 0, 0, 1, 1]], np.array([0, 0, 1, 0, 1]))
    assert finetune_vision.accuracy(lambda _, x: x, {}, data, batch) == 0.6
