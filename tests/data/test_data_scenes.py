import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scenes import NAMES, scene, voc, write_scenes

from driftwise import DriftwiseError
from driftwise.data import Preprocessing, read
from driftwise.data.reading import read_source_images

MASK, BOXES = scene(0)[1:]
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]], np.uint8)


@pytest.fixture
def folder(tmp_path):
    return write_scenes(tmp_path / "scenes")


def truths(path, task="segmentation", names=NAMES, count=4, **options):
    domains = read(path, task=task, **options).for_model(names, count).domains
    return {each.name: [each.sample(row, Preprocessing())[1].truth for row in range(len(each))] for each in domains}


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    return image


@pytest.mark.parametrize(
    "image",
    [
        with_palette(MASK, COLOURS),
        with_palette(3 - MASK, np.repeat(np.arange(3, -1, -1, dtype=np.uint8), 3)),
        Image.fromarray(MASK.astype(np.uint16)),
        Image.fromarray(MASK).convert("RGB"),
        Image.fromarray(MASK).convert("LA"),
    ],
    ids=["palette", "optimised", "16 bits", "grey as RGB", "alpha"],
)
def test_masks_are_read_however_they_were_saved(folder, image):
    image.save(folder / "masks/day/0.png")
    found = truths(folder)
    assert list(found) == ["day", "night"] and np.array_equal(found["day"][0], MASK)


def test_colours_and_names_come_from_a_label_map(folder):
    for path in (folder / "masks").rglob("*.png"):
        Image.fromarray(COLOURS[np.asarray(Image.open(path))]).save(path)
    with pytest.raises(DriftwiseError, match=r"0\.png has the colour"):
        truths(folder)
    lines = [f"{name.title()}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True)]
    (folder / "labelmap.txt").write_text("\r\n".join(["# label:color_rgb:parts:actions", *lines]), "utf-8-sig")
    assert np.array_equal(truths(folder, names=NAMES[::-1])["day"][0], 3 - MASK)


@pytest.mark.parametrize(
    ("value", "options"),
    [(255, {}), (4, {"ignore": 4}), (4, {"mask_classes": ",".join([*NAMES, "void"]), "ignore": "Void"})],
)
def test_ignored_pixels(folder, value, options):
    Image.fromarray(np.where(MASK == 1, value, MASK).astype(np.uint8)).save(folder / "masks/day/0.png")
    assert np.array_equal(truths(folder, **options)["day"][0], np.where(MASK == 1, -1, MASK.astype(int)))


def test_white_is_the_second_of_two_classes(folder):
    for path in (folder / "masks").rglob("*.png"):
        Image.fromarray(255 * (np.asarray(Image.open(path)) > 0).astype(np.uint8)).save(path)
    assert np.array_equal(truths(folder, names=None, count=1)["day"][0], MASK > 0)
    assert truths(folder, names=None, count=2, ignore=255)["day"][0].min() == -1


def test_other_layouts(folder, tmp_path):
    def copy(kind, domain, target, name="{}.png"):
        (tmp_path / target).mkdir(parents=True)
        for number in range(4):
            shutil.copy(folder / kind / domain / f"{number}.png", tmp_path / target / name.format(number))

    copy("images", "day", "sites/yard/Images")
    copy("masks", "day", "sites/yard/Labels", "{}_mask.PNG")
    copy("images", "day", "voc/JPEGImages")
    copy("masks", "day", "voc/SegmentationClass")
    copy("images", "day", "city/leftImg8bit/ulm", "{}_leftImg8bit.png")
    copy("masks", "day", "city/gtFine/ulm", "{}_gtFine_labelTrainIds.png")
    (tmp_path / "voc/SegmentationClass/2.png").unlink()
    (listed := tmp_path / "voc/ImageSets/Segmentation/val.txt").parent.mkdir(parents=True)
    listed.write_text("0\n3\n")
    for path, name, options in (
        (tmp_path / "sites", "yard", {}),
        (listed, "val", {}),
        (tmp_path / "city", "ulm", {}),
        (folder / "images/day", "day", {"masks": folder / "masks/day"}),
        (folder / "coco.json", "day", {}),
    ):
        assert np.array_equal(truths(path, **options)[name][0], MASK), path


def test_a_coco_files_regions_become_masks(folder):
    shutil.rmtree(folder / "masks")
    shutil.rmtree(folder / "Annotations")
    found = truths(folder / "coco.json")["day"]
    assert np.array_equal(found[0], MASK) and not found[3].any()
    assert truths(folder / "coco.json", names=("sky", *NAMES[1:]))["day"][3].max() == -1


@pytest.mark.parametrize("path", ["coco.json", "."])
def test_boxes_are_matched_by_name_and_an_empty_image_is_kept(folder, path):
    found = truths(folder / path, "detection", names=NAMES[::-1])
    first, empty = found["night"][0], found["night"][3]
    assert first.boxes.tolist() == [list(box[1:]) for box in BOXES] and first.labels.tolist() == [2, 1, 0]
    assert empty.boxes.shape == (0, 4)
    assert truths(folder / path, "detection", ignore="green")["day"][0].labels.tolist() == [1, 3]


def test_a_detector_without_names_goes_by_the_categories(folder):
    assert truths(folder / "coco.json", "detection", None, 31)["day"][0].labels.tolist() == [10, 20, 30]
    assert truths(folder / "coco.json", "detection", None, 3)["day"][0].labels.tolist() == [0, 1, 2]
    with pytest.raises(DriftwiseError, match="--classes"):
        truths(folder, "detection", None)


def test_source_images_leave_out_the_masks(folder):
    assert len(read_source_images(folder)) == 8 and len(read_source_images(folder / "coco.json", ["day"])) == 4


def save_mask(mask, **options):
    return lambda folder: Image.fromarray(mask).save(folder / "masks/night/0.png", **options)


def save_xml(old, new):
    return lambda folder: (folder / "Annotations/night/0.xml").write_text(voc((32, 24), BOXES).replace(old, new))


@pytest.mark.parametrize(
    ("task", "damage", "message"),
    [
        ("segmentation", save_mask(MASK[:-1]), r"night.0\.png is 32×23, and its image 32×24"),
        ("segmentation", save_mask(MASK + 1), r"night.0\.png has the class 4, which the model lacks.*--ignore 4"),
        ("segmentation", save_mask(MASK, format="JPEG"), r"night.0\.png is a JPEG"),
        ("segmentation", lambda folder: (folder / "masks/night/1.png").unlink(), r"night.1\.png has no mask"),
        ("detection", lambda folder: (folder / "Annotations/day/2.xml").unlink(), r"day.2\.png has no annotation"),
        ("detection", save_xml("green", "pink"), r"night.0\.xml, has the class 'pink'"),
        ("detection", save_xml("<ymax>6", "<ymax>6,5"), r"0\.xml, bndbox/ymax is '6,5'"),
        ("detection", save_xml("</annotation>", ""), r"Cannot read the annotation .*0\.xml"),
        ("detection", save_xml("<width>32", "<width>64"), r"0\.png is 32×24, but its boxes were drawn at 64×24"),
    ],
)
def test_bad_annotations_are_named(folder, task, damage, message):
    damage(folder)
    with pytest.raises(DriftwiseError, match=message):
        truths(folder, task)


@pytest.mark.parametrize("shape", [None, [[1, 2, 3, 4, 5, 6, 7]], {"size": [24, 32], "counts": [5, 9000]}, "text"])
def test_a_damaged_region_is_named(folder, shape):
    shutil.rmtree(folder / "masks")
    shutil.rmtree(folder / "Annotations")
    coco = json.loads((folder / "coco.json").read_text())
    coco["annotations"][0]["segmentation"] = shape
    (folder / "coco.json").write_text(json.dumps(coco))
    with pytest.raises(DriftwiseError, match=r"images/day/0\.png in .*coco\.json"):
        truths(folder / "coco.json")


def test_real_layouts(shared_data):
    drives = read(shared_data / "camvid", task="segmentation", ignore=11).for_model(None, 11).domains
    assert [each.name for each in drives] == ["0016E5", "0006R0", "0001TP", "Seq05VD"] and sum(map(len, drives)) == 701
    assert drives[0].sample(0, Preprocessing())[1].truth.min() == -1
    (fog,) = read(shared_data / "dawn_fog", task="detection").domains
    assert (len(fog), sum(len(each.rows) for each in fog.annotations)) == (300, 1951)
