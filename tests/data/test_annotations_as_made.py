"""Masks and boxes as other tools write them."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from driftwise import DriftwiseError, DriftwiseWarning
from driftwise.data import Preprocessing, read, read_class_names

MASK = np.zeros((24, 32), np.uint8)
MASK[3:11, 5:18] = 1
NAMES = ("background", "crack")


def write(folder, mask, name="masks/a.png", image="images/a.png", exif=None, mask_exif=None):
    for path, picture, orientation in ((image, Image.fromarray(200 * MASK), exif), (name, mask, mask_exif)):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        tags = Image.Exif()
        tags.update({274: orientation} if orientation else {})
        picture.save(folder / path, exif=tags)
    return folder


def sample(path, names=NAMES, count=2, task="segmentation", **options):
    image, scene = read(path, task=task, **options).for_model(names, count).domains[0].sample(0, Preprocessing())
    return (image[0] > 0.5).numpy(), scene.truth


@pytest.mark.parametrize(("turn", "own"), [*((turn, turn) for turn in range(2, 9)), (5, None), (6, None), (8, None)])
def test_a_mask_is_turned_as_its_image_is(tmp_path, turn, own):
    assert np.array_equal(*sample(write(tmp_path, Image.fromarray(MASK), exif=turn, mask_exif=own)))


def test_a_turn_that_no_size_shows_is_named(tmp_path):
    write(tmp_path, Image.fromarray(MASK[::-1, ::-1]), exif=3)
    with pytest.warns(DriftwiseWarning, match="EXIF turn"):
        assert np.array_equal(*sample(tmp_path))


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("masks/a.jpg", Image.fromarray(255 * MASK).convert("RGB")),
        ("masks/a.png", Image.fromarray(np.where(MASK, 250 + np.arange(32) % 6, np.arange(32) % 4).astype(np.uint8))),
        ("images/a_mask.png", Image.fromarray(MASK)),
    ],
)
def test_black_and_white_masks_with_strays_and_masks_beside_their_images(tmp_path, name, mask):
    assert np.array_equal(sample(write(tmp_path, mask, name))[1], MASK)


def test_a_jpeg_of_class_numbers_is_refused(tmp_path):
    with pytest.raises(DriftwiseError, match=r"JPEG.*as PNG"):
        sample(write(tmp_path, Image.fromarray(MASK), "masks/a.jpg"))


@pytest.mark.parametrize(("grey", "mode"), [(255, "1"), (128, "L"), (128, "LA")])
def test_grey_values_may_be_the_tables_colours(tmp_path, grey, mode):
    write(tmp_path, Image.fromarray(grey * MASK).convert(mode))
    (tmp_path / "labelmap.txt").write_text(f"crack:{grey},{grey},{grey}::\nbackground:0,0,0::\n")
    assert np.array_equal(sample(tmp_path)[1], MASK)


@pytest.mark.parametrize("names", [NAMES, None])
def test_masks_that_are_numbered_from_one(tmp_path, names):
    values = MASK + 1
    values[0] = 0
    write(tmp_path, Image.fromarray(values))
    with pytest.raises(DriftwiseError, match="--reduce-labels"):
        sample(tmp_path, names)
    assert np.array_equal(sample(tmp_path, names, reduce_labels=True)[1], values.astype(int) - 1)


@pytest.mark.parametrize("table", ["id,name\n3,crack\n2,background\n255,void", "2;background\n3;crack\n"])
def test_a_tables_numbers_are_the_masks(tmp_path, table):
    (write(tmp_path, Image.fromarray(MASK + 2)) / "names.csv").write_text(table)
    assert np.array_equal(sample(tmp_path, mask_classes=str(tmp_path / "names.csv"))[1], MASK)
    with pytest.raises(DriftwiseError, match="from 0 or 1"):
        read_class_names(tmp_path / "names.csv")
    (tmp_path / "names.csv").write_text("id,name\n2,crack\n1,background\n255,void")
    assert read_class_names(tmp_path / "names.csv") == NAMES


@pytest.mark.parametrize("has_train_ids", [False, True])
def test_cityscapes_as_it_is_downloaded(tmp_path, has_train_ids):
    ids, image = np.where(MASK, 26, 7).astype(np.uint8), "leftImg8bit/val/ulm/ulm_1_leftImg8bit.png"
    expected = np.where(MASK, 13, 0)
    write(tmp_path, Image.fromarray(ids), "gtFine/val/ulm/ulm_1_gtFine_labelIds.png", image)
    if has_train_ids:
        write(
            tmp_path, Image.fromarray(expected.astype(np.uint8)), "gtFine/val/ulm/ulm_1_gtFine_labelTrainIds.png", image
        )
    assert np.array_equal(sample(tmp_path, None, 19)[1], expected)


def coco(folder, *more, exif=None, category=1, info=None, **own):
    write(folder, Image.fromarray(MASK), "other/a.png", exif=exif)
    crack = {
        "image_id": 1,
        "category_id": category,
        "bbox": [5, 3, 13, 8],
        "segmentation": [[5, 3, 18, 3, 18, 11, 5, 11]],
    }
    content = {
        "images": [{"id": 1, "file_name": "images/a.png", "width": 32, "height": 24}],
        "annotations": [crack | own, *(crack | each for each in more)],
        "categories": [{"id": category, "name": "crack"}],
        "info": info,
    }
    (folder / "coco.json").write_text(json.dumps(content))
    return folder / "coco.json"


@pytest.mark.parametrize("harmless", [{"segmentation": [[1, 1]]}, {"image_id": 9}, {"bbox": [40, 3, 5, 5]}])
def test_one_harmless_item_is_skipped_and_counted(tmp_path, harmless):
    assert np.array_equal(sample(path := coco(tmp_path, harmless))[1], MASK)
    assert any("skipped: 1." in note for note in read(path, task="segmentation").notes)


def test_cvats_masks_are_no_crowds_and_real_crowds_are_counted(tmp_path):
    path = coco(tmp_path, {"iscrowd": 1, "attributes": {"occluded": False}}, iscrowd=1)
    (annotation,) = read(path, task="detection").for_model(NAMES, 2).domains[0].annotations
    assert annotation.unscored(annotation.read((24, 32))) == (1, 2)


def test_label_studios_boxes_are_on_the_upright_picture(tmp_path):
    image, _ = sample(coco(tmp_path, exif=6, info={"contributor": "Label Studio"}), task="detection")
    assert np.array_equal(image, np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "images/a.png"))) > 0)
    assert np.array_equal(sample(coco(tmp_path, exif=6), task="detection")[0], MASK)


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_a_first_category_is_not_taken_for_the_background(tmp_path, task):
    with pytest.raises(DriftwiseError, match=r"may be the background.*--classes"):
        sample(coco(tmp_path, category=0), None, task=task)


@pytest.mark.parametrize(
    "form", ["<Object>{}</Object>", "<objects>{}</objects>", "<objects><object>{}</object></objects>"]
)
def test_voc_objects_under_other_tags(tmp_path, form):
    box = "<name>crack</name><bndbox><xmin>5</xmin><ymin>3</ymin><xmax>18</xmax><ymax>11</ymax></bndbox>"
    (write(tmp_path, Image.fromarray(MASK), "other/a.png") / "Annotations").mkdir()
    (tmp_path / "Annotations/a.xml").write_text(f"<annotation>{form.format(box)}</annotation>")
    assert sample(tmp_path, task="detection")[1].boxes.tolist() == [[5, 3, 18, 11]]
    (tmp_path / "Annotations/a.xml").write_text(f"<annotation><item>{box}</item></annotation>")
    with pytest.raises(DriftwiseError, match="no <object>"):
        sample(tmp_path, task="detection")
