import numpy as np
import pytest
from PIL import Image

from driftwise import DriftwiseError
from driftwise.data import read
from driftwise.data.reading import read_source_images

LINE, BOX = "1 0.5 0.25 0.5 0.25\n", [10, 2.5, 30, 7.5]
NAMES = "names: [car, 'no']\n"


def write(folder, line=LINE, described="val: images/val\n" + NAMES, images="images/val", labels="labels/val"):
    for part in (images, labels):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name in ("a.b.jpg", "empty.png"):
        Image.new("RGB", (40, 20)).save(folder / images / name)
    (folder / labels / "a.b.txt").write_text(line)
    if described:
        (folder / "data.yaml").write_text(described)
    return folder


def assert_read(path, names=("no", "bus", "car"), label=0):
    (domain,) = read(path, task="detection").for_model(names, 3).domains
    found, nothing = (each.read((20, 40)) for each in domain.annotations)
    np.testing.assert_allclose(found.boxes, [BOX])
    assert found.labels.tolist() == [label] and not len(nothing.boxes)


@pytest.mark.parametrize("given", ["", "data.yaml", "images", "images/val"])
def test_classes_are_matched_by_name_from_any_place_in_the_folder(tmp_path, given):
    assert_read(write(tmp_path) / given)


@pytest.mark.parametrize(
    "line",
    [
        *("\ufeff\r\n1.0\t0.5\t.25\t5e-1\t0.25\r\n\r\n", "1,0.5,0.25,0.5,0.25", "1, 0.5, 0.25, 0.5, 0.25"),
        *("1;0,5;0,25;0,5;0,25", "1 0,5 0,25 0,5 0,25", "1 0.25 0.125 0.75 0.2 0.5 0.375"),
    ],
)
def test_a_line_as_people_save_it(tmp_path, line):
    assert_read(write(tmp_path, line))


@pytest.mark.parametrize(
    "described",
    [
        "path: /content/elsewhere\nVal: images\\val\ntest:\nNames:\n  1: no\n  0: car\n",
        "train: ../images/val\nval: ../images/val\ntest: ../test/images\nnc: 2\n" + NAMES,
        "val: list.txt\n" + NAMES,
        "path: images\nval: [val]\n" + NAMES,
    ],
)
def test_data_yaml_as_tools_write_it(tmp_path, described):
    (tmp_path / "list.txt").write_text("./images/val/a.b.jpg\n\n./images/val/empty.png\n")
    assert_read(write(tmp_path, described=described) / "data.yaml")


def test_labels_beside_the_images_with_or_without_a_list_of_names(tmp_path):
    assert_read(write(tmp_path, described=None, images="shots", labels="shots") / "shots", label=1)
    (tmp_path / "shots/classes.txt").write_text("car\nno\n")
    assert_read(tmp_path / "shots")


def test_the_training_split_is_the_source(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path, LINE, "train: train/images\nval: valid/images\n" + NAMES, f"{split}/images", f"{split}/labels")
    assert_read(tmp_path / "data.yaml")
    assert read(tmp_path / "data.yaml", task="detection").source.items[0] == "train/images/a.b.jpg"
    assert list(read_source_images(str(tmp_path / "data.yaml")).items)[-1] == "train/images/empty.png"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"line": "1 20 5 20 5"}, "Line 1 .* outside 0 to 1"),
        ({"line": LINE + "1 0.5 0.25 0.5 0.25 0.9"}, "Line 2 .* has 6 values"),
        ({"line": "car 0.5 0.25 0.5 0.25"}, "no number"),
        ({"line": "0.5 0.25 0.5 0.25 1"}, "class's number"),
        ({"line": "2 0.5 0.25 0.5 0.25"}, "class names lack it"),
        ({"described": "val: images/val\n"}, "does not name its classes"),
        ({"described": "val: images/val\nnc: 3\n" + NAMES}, "nc: 3"),
        ({"described": "val: images/val\nnames:\n  0: car\n  0: bus\n"}, "twice"),
        ({"described": "val: images/night\n" + NAMES}, "not there"),
        ({"described": "val: [images"}, "Cannot read"),
        ({"labels": "labels/other"}, "no boxes"),
    ],
)
def test_what_is_unclear_gets_its_cause(tmp_path, change, cause):
    with pytest.raises(DriftwiseError, match=cause):
        assert_read(write(tmp_path, **change) / "data.yaml")
