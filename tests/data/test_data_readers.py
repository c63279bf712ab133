import json
import pickle
import unicodedata

import numpy as np
import pytest
import torch
from miniatures import pixels, save
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from driftwise.data import CORRUPTIONS, Preprocessing, read
from driftwise.data.readers.crops import Box, clad_window
from driftwise.errors import DriftwiseError


def write(root, *names):
    for name in names:
        save(root / name, pixels(0, (8, 8)))
    return root


def contents(data):
    return {
        domain.name: [
            (item, data.classes[label] if data.classes else label)
            for item, label in zip(domain.items, domain.labels, strict=True)
        ]
        for domain in data.domains
    }


def test_class_folders_are_read_in_natural_order_without_junk(tmp_path):
    root = write(tmp_path / "pets", "dog/frame10.png", "dog/frame2.PNG", "cat/a.JPG", ".cache/b.png", "__MACOSX/c.png")
    for junk in (".DS_Store", "dog/Thumbs.db", "dog/._frame2.png", "cat/phone.heic"):
        (root / junk).write_text("junk")
    (root / "dog" / "circle").symlink_to(root)
    data = read(root)
    assert contents(data) == {"pets": [("cat/a.JPG", "cat"), ("dog/frame2.PNG", "dog"), ("dog/frame10.png", "dog")]}
    assert data.notes == ("Files in pets that are not read as images: 1 .heic.",)


def test_other_files_beside_class_folders_do_not_take_over(tmp_path):
    write(tmp_path, "cat/a.png", "dog/a.png")
    (tmp_path / "labels.csv").write_text("index,name\n0,cat\n1,dog\n")
    np.savez(tmp_path / "statistics.npz", mean=[0.5])
    assert read(tmp_path).classes == ("cat", "dog")


def test_domains_share_their_classes_even_if_one_lacks_some(tmp_path):
    data = read(write(tmp_path, "week10/Dog/a.png", "week2/cat/a.png", "week2/dog/a.png"))
    assert [(domain.name, domain.labels.tolist()) for domain in data.domains] == [("week2", [1, 0]), ("week10", [0])]
    assert data.classes == ("Dog", "cat")


def test_domains_and_source_are_chosen_by_name(tmp_path):
    write(tmp_path, *(f"{domain}/{name}/a.png" for domain in ("a", "b", "c", "d") for name in "xy"))
    data = read(tmp_path, source_domains="d, B")
    assert list(contents(data)) == ["a", "c"]
    assert list(data.source.items) == ["d/x/a.png", "d/y/a.png", "b/x/a.png", "b/y/a.png"]
    assert list(contents(read(tmp_path, domains=["c", "a"]))) == ["c", "a"]
    with pytest.raises(DriftwiseError, match=r"no domain 'e'\. Choose from: a, b, c, d"):
        read(tmp_path, domains="e")


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "no images in"),
        (["a.png"], {}, "have no labels"),
        (["cat/a.png", "cat/b.png", "cat/more/c.png"], {}, "different depths.*cat/more/c.png"),
        (["cat/a.png"], {"severity": 3}, "severity applies to CIFAR-10-C"),
    ],
)
def test_bad_folders_are_explained(tmp_path, files, options, message):
    with pytest.raises(DriftwiseError, match=message):
        read(write(tmp_path, *files), **options)


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(DriftwiseError, match=r"no file or folder .*nowhere"):
        read(tmp_path / "nowhere")


@pytest.fixture
def manifest(tmp_path):
    write(tmp_path, "img/a.png", "img/é b.png")

    def written(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return written


@pytest.mark.parametrize(
    "text",
    [
        "path,label,domain\nimg/a.png,cat,night\nimg/é b.png,sea lion,day\n",
        "\ufeffsep=;\r\nPath;LABEL;Domain;\r\nimg\\a.png;cat;night;\r\n;;;\r\nimg\\é b.png;sea\xa0lion;day;\r\n",
        'Week 3, all\n\nnote\tdomain\tclass\tfile name\nx, y\tnight\t"cat"\timg/a.png\n\tday\tsea lion \timg/é b.png',
        unicodedata.normalize("NFD", "# mine\rpath, label, domain\rimg/a.png, cat, night\rimg/é b.png, sea lion, day"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, text):
    data = read(manifest(text))
    assert contents(data) == {"night": [("img/a.png", "cat")], "day": [("img/é b.png", "sea lion")]}
    assert [domain.group for domain in data.domains] == ["night", "day"]


@pytest.mark.parametrize("twelve", ["12", "12.0", '"12,00"', "1.2E+01", "'012", "\uff11\uff12"])
def test_a_manifests_numbers_are_the_models_classes(manifest, twelve):
    data = read(manifest(f"path,label\nimg/a.png,{twelve}\nimg/a.png,3\n").parent)
    assert (data.classes, data.domains[0].labels.tolist()) == (None, [12, 3])


def test_a_manifests_spellings_of_one_class_are_one_class(manifest):
    assert read(manifest("path,label\nimg/a.png,Cat\nimg/a.png,cat.\nimg/a.png,CAT\n")).classes == ("Cat",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("img/a.png,cat\n", "no header.*Add the line 'path,label'"),
        ('path,label,note\nimg/a.png,cat,"big\nimg/a.png,dog,x\n', "line 2: a quote is never closed"),
        ('path;label\n\nimg/a.png;cat\nimg/a.png;"dog', "line 4: a quote is never closed"),
        ('path,label,note\nimg/a.png,cat,"big\nimg/a.png,dog,5"\n', "line 2: a quote joins several rows"),
        ("Filename;Width;Kind\nimg/a.png;8;cat\n", "no column 'label'.*label=HEADING, from: Filename, Width, Kind"),
        ("path,label\nimg/a.png,cat\nimg/a.png,N/A\n", "line 3: the label is 'N/A'"),
        ("path,label\nimg/a.png,NaN\nimg/a.png,cat\n", "line 2: the label is 'NaN'"),
        ("path,label\nimg/a.png,cat\nimg/a.png,NULL\n", "line 3: the label is 'NULL'"),
        ("path,label\nimg/a.png,cat\nother/img/a.png,dog\n", "do not exist"),
        ("path,label\n", "lists no images"),
        ("path,label\nimg/a.png,1\nimg/gone.png,1\n", r"gone.png' \(line 3\)"),
        ("path,label\nimg/a.png,cat\nimg/a.png,\n", "line 3: the label is empty"),
        ("path,label\nimg/a.png,1\nimg/a.png,-1\n", "line 3: the label is '-1'"),
        ('path,label\nimg/a.png,"1,000"\n', "line 2: the label is '1,000'"),
        ("path,label\nimg/a.png,cat\nimg/a.png,#N/A\n", "line 3: the label is '#N/A'"),
        ("path,label\nimg/a.png,tench, Tinca tinca\n", "line 2, has more cells"),
        ("path,label,label\nimg/a.png,1,2\n", "two columns called label"),
        ("path,label,domain\nimg/a.png,1,day\nimg/a.png,1,\n", "line 3: the domain is empty"),
    ],
)
def test_a_bad_manifest_is_explained(manifest, text, message):
    with pytest.raises(DriftwiseError, match=message):
        read(manifest(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_manifest_in_another_encoding_is_refused(manifest, encoding):
    with pytest.raises(DriftwiseError, match="UTF-8"):
        read(manifest("path,label\nimg/é b.png,1\n", encoding))


@pytest.mark.parametrize("three", ["3.0", "3E+00", "'3"])
def test_a_number_among_names_is_one_class(manifest, three):
    assert read(manifest(f"path,label\nimg/a.png,{three}\nimg/a.png,3\nimg/a.png,cat\n")).classes == ("3", "cat")


def test_a_label_that_may_mean_none_is_noted(manifest):
    assert "'None' is read as a class" in read(manifest("path,label\nimg/a.png,None\nimg/a.png,cat\n")).notes[0]


def test_a_note_may_have_several_lines(manifest):
    file = manifest('note,path,label\n"big,\nreally",img/a.png,"cat" \n5" wide,img/a.png,dog')
    assert contents(read(file)) == {"labels": [("img/a.png", "cat"), ("img/a.png", "dog")]}


@pytest.mark.parametrize(
    "columns", ["path=Photo, label=species,domain=site", {"path": "photo", "label": "Species", "domain": "site"}]
)
def test_columns_can_be_named(manifest, columns):
    file = manifest("photo,label,species,site\nimg/a.png,x,cat,north\n")
    for path in (file, file.parent):
        assert contents(read(path, columns=columns)) == {"north": [("img/a.png", "cat")]}
    for wrong, message in (("path=photo,domain=place", "no column 'place'"), ("species", "cannot be 'species'")):
        with pytest.raises(DriftwiseError, match=message):
            read(file, columns=wrong)


def test_a_surprising_order_is_noted(manifest):
    assert "class by class" in read(manifest("path,label\n" + "img/a.png,0\n" * 10 + "img/a.png,1\n" * 10)).notes[0]
    assert "one stretch" in read(manifest("path,label,domain\nimg/a.png,0,a\nimg/a.png,0,b\nimg/a.png,0,a")).notes[0]


IMAGES = np.stack([pixels(label, (6, 5)) for label in range(4)])
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255


def loaded(domain):
    return torch.stack([image for image, _ in domain.dataset(Preprocessing())])


@pytest.mark.parametrize("write_arrays", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("images", [IMAGES, np.asfortranarray(IMAGES), TENSORS.numpy()])
def test_arrays_are_read_row_by_row(tmp_path, write_arrays, images):
    write_arrays(tmp_path / "set.npz", labels=[[3], [1], [0], [1]], images=images)
    (domain,) = read(tmp_path / "set.npz").domains
    assert torch.equal(loaded(domain), TENSORS)
    assert (domain.name, domain.labels.tolist(), domain.items[2]) == ("set", [3, 1, 0, 1], "set.npz#2")
    assert torch.equal(loaded(pickle.loads(pickle.dumps(domain))), TENSORS)


def test_a_folder_of_arrays_is_in_the_usual_order_of_corruptions(tmp_path):
    for name in CORRUPTIONS:
        np.savez(tmp_path / f"{name}.npz", images=IMAGES, labels=["b", "a", "b", "c"])
    data = read(tmp_path)
    assert tuple(contents(data)) == CORRUPTIONS
    assert [name for _, name in contents(data)["fog"]] == ["b", "a", "b", "c"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES}, "no array 'images', only pictures"),
        ({"images": IMAGES, "labels": [0, 1]}, "4 images, but labels of shape"),
        ({"images": IMAGES, "labels": [0, 1, -1, 0]}, "Image 2 of .* has the label -1"),
        ({"images": IMAGES.reshape(4, -1), "labels": [0] * 4}, r"shape \(4, 90\)"),
        ({"images": IMAGES, "labels": np.array([{}] * 4)}, "plain numbers or text"),
    ],
)
def test_bad_arrays_are_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(DriftwiseError, match=message):
        read(tmp_path / "set.npz")


def test_any_dataset_is_a_domain():
    labels = torch.tensor([2, 0, 1, 1])
    records = [{"image": image, "label": int(label)} for image, label in zip(IMAGES, labels, strict=True)]
    data = read({"tensors": TensorDataset(TENSORS, labels), "pair": (IMAGES, labels), "records": records})
    assert list(contents(data)) == ["tensors", "pair", "records"]
    for domain in data.domains:
        assert torch.equal(loaded(domain), TENSORS)
        assert domain.labels.tolist() == [2, 0, 1, 1]
    with pytest.raises(DriftwiseError, match="Cannot read a DataLoader"):
        read(DataLoader(records))


def test_a_datasets_own_labels_count_not_its_targets(tmp_path):
    class Flipped(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 1 - label

    write(tmp_path, "cat/a.png", "dog/a.png")
    assert contents(read(Subset(ImageFolder(tmp_path), [1]))) == {"data": [("data#0", "dog")]}
    assert read(Flipped(tmp_path)).domains[0].labels.tolist() == [1, 0]


def test_the_validation_split_is_the_end_of_numpys_permutation():
    (domain,) = read((np.zeros((25, 4, 4), np.uint8), np.arange(25))).domains
    training, validation = domain.split(2020)
    rows = np.random.RandomState(2020).permutation(25).tolist()
    assert (training.labels.tolist(), validation.labels.tolist()) == (rows[:22], rows[22:])


@pytest.fixture
def coco(tmp_path):
    for number, name in enumerate("abc"):
        save(tmp_path / "val" / f"{name}.png", pixels(number, (40, 60)))
    (tmp_path / "annotations").mkdir()

    def written(fields=({}, {}, {}), **changes):
        images = [{"id": id, "file_name": f"{'abc'[id]}.png", **own} for id, own in enumerate(fields)]
        boxes = [{"id": 7 + id, "image_id": str(id), "category_id": 9, "bbox": [20, 10, 10, 6]} for id in range(3)]
        boxes[0] |= {"category_id": 3} | changes
        categories = [{"id": 9, "name": "bus"}, {"id": 3, "name": "car"}]
        file = tmp_path / "annotations" / "instances_val.json"
        file.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
        return file

    return written


def test_coco_boxes_become_square_crops(coco):
    data = read(coco())
    assert contents(data) == {"instances_val": [("a.png#7", "car"), ("b.png#8", "bus"), ("c.png#9", "bus")]}
    assert np.array_equal(data.domains[0].load(1), pixels(1, (40, 60))[3:23, 15:35])
    assert len(read(coco(iscrowd=1)).domains[0]) == 2


@pytest.mark.parametrize(
    ("fields", "order"),
    [
        ([{"date_captured": time} for time in ("2020-03-01 09:00", "2020:01:05 10:00", "2020-02-01")], "bca"),
        ([{"video_id": video, "frame": frame} for video, frame in ((2, "10"), (1, "1"), (2, "9"))], "cab"),
        ([{"sequence": name, "frame": 3 - at} for at, name in enumerate((" north ", "north", "NORTH"))], "cba"),
        ([{"video_id": video, "frame": 3 - at} for at, video in enumerate((1, 1.0, "1"))], "cba"),
        ([{"timestamp": time} for time in (1.7e18, 1.6e18, "1.65E+18")], "bca"),
        ([{"timestamp": 1_600_000_000_000_000_000 + late} for late in (2, 1, 0)], "cba"),
        ([{"frame": frame} for frame in (0, 1, 0)], "abc"),
    ],
)
def test_coco_is_in_time_order(coco, fields, order):
    assert "".join(item[0] for item in read(coco(fields)).domains[0].items) == order


def test_coco_boxes_drawn_without_exif_rotation_are_cropped_without_it(coco, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels(0, (40, 60))).save(tmp_path / "val" / "a.png", exif=exif)
    (domain,) = read(coco([{"width": 60, "height": 40}] * 3)).domains
    assert np.array_equal(domain.load(0), pixels(0, (40, 60))[3:23, 15:35])


@pytest.mark.parametrize(
    "names", [("day", "DAY", "day "), ("é1", "e\u03011", "É1"), ("car park", "car_park", "Car-Park")]
)
def test_coco_spellings_of_one_domain_are_one_domain(coco, names):
    assert list(contents(read(coco([{"domain": name} for name in names])))) == [names[0]]


@pytest.mark.parametrize("id", [3, "3", 3.0])
def test_coco_categories_cannot_share_an_id(coco, id):
    content = json.loads((file := coco()).read_text())
    content["categories"].append({"id": id, "name": "van"})
    file.write_text(json.dumps(content))
    with pytest.raises(DriftwiseError, match=r"'car' and 'van' .* share the id 3"):
        read(file)


def test_coco_domains_come_from_a_field(coco):
    file = coco(
        [{"sequence": "z", "light": "day"}, {"sequence": "y", "light": "day"}, {"sequence": "x", "light": "dusk"}]
    )
    assert list(contents(read(file))) == ["z", "y", "x"]
    assert list(contents(read(file, domain_field="light"))) == ["day", "dusk"]
    with pytest.raises(DriftwiseError, match=r"no 'weather'.*sequence, light"):
        read(file, domain_field="weather")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"category_id": 4}, "Annotation 7 .* unknown category_id 4"),
        ({"bbox": [1, 2]}, "annotations.0.bbox"),
        ({"bbox": [90, 2, 5, 5]}, "Box 7 lies outside a.png"),
        ({"fields": [{"date_captured": "01/02/2020"}] * 3}, "'01/02/2020'"),
        ({"fields": [{"width": 120, "height": 80}] * 3}, "is 60×40, but its boxes were drawn at 120×80"),
        ({"fields": [{}, {}, {"file_name": "gone.png"}]}, "not in .*gone.png"),
    ],
)
def test_bad_coco_files_are_explained(coco, changes, message):
    with pytest.raises(DriftwiseError, match=message):
        read(coco(**changes)).domains[0].load(0)


@pytest.mark.parametrize(
    ("box", "window"),
    [
        ((100, 200, 41, 21), (95, 185, 145, 235)),
        ((0, 0, 40, 20), (0, 0, 50, 50)),
        ((1880, 1060, 40, 20), (1869, 1029, 1919, 1079)),
        ((0, 0, 1900, 1000), (411, 0, 1489, 1078)),
    ],
)
def test_clads_window(box, window):
    assert clad_window(Box("", 0, 0, *box), 1920, 1080) == window


def test_the_real_sets_have_their_published_sizes(shared_data):
    camvid = read(shared_data / "camvid", source_domains="0016E5")
    assert [domain.name for domain in camvid.domains] == ["0006R0", "0001TP", "Seq05VD"]
    assert (len(camvid.stream()), len(camvid.source)) == (3080, 5839 - 3080)
    assert len(read(shared_data / "pacs", source_domains="photo").stream()) == 8321
    assert len(read(shared_data / "photos" / "labels.csv").stream()) == 400
