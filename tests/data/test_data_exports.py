"""Labels in the forms that labelling tools export, and that data sets are published in."""

import json

import numpy as np
import pytest
from miniatures import pixels, save

from driftwise.data import Unlabelled, read
from driftwise.errors import DriftwiseError


def export(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            save(root / name, pixels(0, (40, 60)))
        else:
            (root / name).write_text(content)
    return root


def coco(*names, categories=({"id": 1, "name": "cat"},), **fields):
    images = [{"id": id, "file_name": name, "width": 60, "height": 40, **fields} for id, name in enumerate(names)]
    boxes = [{"id": id, "image_id": id, "category_id": 1, "bbox": [20, 10, 10, 6]} for id in range(len(names))]
    return json.dumps({"images": images, "annotations": boxes, "categories": categories})


@pytest.mark.parametrize(
    ("listed", "file"),
    [
        (r"..\..\media\upload\4\a1-cat.png", "images/a1-cat.png"),
        ("/data/upload/4/0a1b2c3d-cat.png", "images/cat.png"),
        ("/data/local-files/?d=pets/my%20cat.png", "pets/my cat.png"),
        ("https://bucket.invalid/pets/cat.png?signature=a/b", "images/cat.png"),
        (r"C:\Users\me\pets\cat.png", "cat.png"),
        ("images/4/cat.png", "images/cat.png"),
    ],
)
def test_a_servers_paths_are_found_by_name(tmp_path, listed, file):
    table = f'"annotation_id","annotator","choice","id","image"\n7,"1","cat",3,"{listed}"\n'
    export(tmp_path, {file: None, "result.json": coco(listed), "project.csv": table})
    boxes, whole = read(tmp_path), read(tmp_path / "project.csv")
    assert np.array_equal(boxes.domains[0].load(0), pixels(0, (40, 60))[3:23, 15:35])
    assert (list(whole.domains[0].items), whole.classes) == ([file], ("cat",))
    assert "found by name" in boxes.notes[0]
    assert Unlabelled(tmp_path / "project.csv").items == [file]


def test_namesakes_are_told_apart_by_their_folders_or_refused(tmp_path):
    export(tmp_path, {"a.png": None, "list.csv": "path,label\n/srv/day/a.png,0\n/srv/night/a.png,1\n"})
    with pytest.raises(DriftwiseError, match=r"/srv/day/a\.png.*/srv/night/a\.png"):
        read(tmp_path / "list.csv")
    export(tmp_path, {"day/a.png": None, "night/a.png": None})
    assert list(read(tmp_path / "list.csv").domains[0].items) == ["day/a.png", "night/a.png"]


@pytest.mark.parametrize("subset", ["default", "night_drive"])
def test_cvats_coco_export(tmp_path, subset):
    file = f"annotations/instances_{subset}.json"
    export(tmp_path, {f"images/{subset}/a.png": None, file: coco("a.png", date_captured=0)})
    assert read(tmp_path / file).domains[0].load(0).size == (20, 20)


def test_roboflows_project_is_no_class(tmp_path):
    names = [("pets", "none"), ("cat", "pets"), ("dog", "pets")]
    categories = [{"id": id, "name": name, "supercategory": above} for id, (name, above) in enumerate(names)]
    data = read(export(tmp_path, {"a.png": None, "_annotations.coco.json": coco("a.png", categories=categories)}))
    assert (data.classes, data.domains[0].labels.tolist()) == (("cat", "dog"), [0])


@pytest.mark.parametrize(
    "table",
    [
        "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\na.png;60;40;5;5;50;35;16\n",
        "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path\n60,40,5,5,50,35,16,a.png\n",
        ",image_path,target,fold\n0,a.png,16,2\n",
    ],
)
def test_tables_as_data_sets_publish_them(tmp_path, table):
    assert read(export(tmp_path, {"a.png": None, "GT.csv": table}) / "GT.csv").domains[0].labels.tolist() == [16]


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({"train/a.png": None, "valid/a.png": None, "train/_annotations.coco.json": "{}"}, "", "train/_annotations"),
        ({"train/images/a.png": None, "train/labels/a.txt": "0 .5 .5 .1 .1"}, "", "as COCO first"),
        ({"JPEGImages/a.png": None, "Annotations/a.xml": "<annotation/>"}, "", "Annotations/a.xml"),
        ({"images/default/a.png": None, "annotations/instances_default.json": "{}"}, "", "instances_default"),
        ({"a.png": None, "a.csv": "filename,class,xmin\na.png,cat,1\na.png,dog,9"}, "a.csv", "a row for each box"),
        ({"a.png": None, "a.csv": 'image,choice\na.png,"{""choices"": [""a"", ""b""]}"'}, "a.csv", "no single class"),
        ({"a.png": None, "a.csv": "filename, cat, dog\na.png, 1, 0"}, "a.csv", "no column 'label'"),
        ({"a.json": '[{"id": 1, "data": {}, "annotations": []}]'}, "a.json", "not a COCO"),
    ],
)
def test_an_export_that_is_not_read_is_refused_and_not_misread(tmp_path, files, given, message):
    with pytest.raises(DriftwiseError, match=message):
        read(export(tmp_path, files) / given)
