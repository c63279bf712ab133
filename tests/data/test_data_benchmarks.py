import json
import pickle
import shutil

import miniatures
import numpy as np
import pytest
import torch

from driftwise.data import CORRUPTIONS, Preprocessing, read
from driftwise.data.benchmarks import BENCHMARKS, locate
from driftwise.data.benchmarks.shift import SIZES, shift_window
from driftwise.data.readers.crops import Box
from driftwise.errors import DriftwiseError


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for write in miniatures.ALL.values():
        write(folder)
    return folder


def names(data):
    return tuple(domain.name for domain in data.domains)


@pytest.mark.parametrize(
    ("key", "domains", "classes", "source"),
    [
        ("cifar10c", CORRUPTIONS, 10, 40),
        ("cifar100c", CORRUPTIONS, 100, 40),
        ("cifar101", ("cifar10.1",), 10, 40),
        ("imagenetc", CORRUPTIONS, 1000, 12),
        ("cladc", ("T1", "T2", "T3", "T4", "T5"), 6, 19),
        ("shiftc", tuple(SIZES)[1:], 6, 18),
        ("core50", tuple(f"s{number}" for number in range(1, 12)), 50, 0),
        ("domainnet126", ("real", "painting", "clipart", "sketch"), 126, 0),
    ],
)
def test_a_benchmark_is_recognised_and_each_image_has_its_label(root, key, domains, classes, source):
    data = read(locate(key, root))
    assert (data.benchmark, names(data), data.num_classes) == (BENCHMARKS[key].title, domains, classes)
    assert len(data.source or ()) == source
    assert data.order == ("given" if key in ("cladc", "shiftc") else "shuffled")
    assert data.notes[0].startswith(f"This is a part of {data.benchmark}")
    domain = data.domains[-1]
    images = torch.stack([domain.image(index, data.preprocessing) for index in range(len(domain))])
    middle = 255 * images[:, :, images.shape[2] // 2, images.shape[3] // 2]
    drawn = torch.cdist(middle, torch.tensor(miniatures.COLOURS).float()).argmin(1)
    expected = np.minimum(domain.labels, 3) if key == "imagenetc" else domain.labels % 6
    assert drawn.tolist() == expected.tolist()


def test_a_folder_of_benchmarks_is_read_only_if_it_holds_one(root, tmp_path):
    miniatures.cladc(tmp_path)
    assert read(tmp_path).benchmark == "CLAD-C"
    with pytest.raises(DriftwiseError, match="several benchmarks"):
        read(root)


def test_a_benchmark_keeps_its_numbering_but_not_for_a_model_of_another_size(root):
    data = read(root / "CIFAR-10-C")
    assert data.for_model([f"c{n}" for n in range(10)], 10).source.labels.tolist() == data.source.labels.tolist()
    assert data.for_model(data.classes[::-1], 10).source.labels.tolist() == (9 - data.source.labels).tolist()
    with pytest.raises(DriftwiseError, match="10 classes"):
        data.for_model(None, 1000)


def test_cifars_severities_are_blocks_of_rows(root):
    (fog,) = read(root / "CIFAR-10-C", domains="fog", severity=2).domains
    assert np.array_equal(fog.load(3), np.load(root / "CIFAR-10-C" / "fog.npy")[8 + 3])
    with pytest.raises(DriftwiseError, match="1 to 5"):
        read(root / "CIFAR-10-C", severity=6)


def test_cifars_clean_set_is_its_source_and_can_be_read_alone(root):
    clean = read(root / "cifar-100-python")
    assert (names(clean), clean.classes[1], clean.domains[0].labels[:3].tolist()) == (("train",), "kind1", [0, 1, 2])
    assert np.array_equal(clean.domains[0].load(1), miniatures.pixels(1, seed=1))
    assert len(read(root / "cifar-10-batches-py", domains="test").stream()) == 8


def test_cifars_pickles_cannot_call_anything(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(DriftwiseError, match="not a batch of CIFAR"):
        read(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_a_part_says_what_it_lacks(root, tmp_path):
    for name in ("labels", "fog", "snow"):
        shutil.copy(root / "CIFAR-10-C" / f"{name}.npy", tmp_path)
    data = read(tmp_path)
    assert (names(data), data.source) == (("snow", "fog"), None)
    assert "it lacks gaussian_noise" in data.notes[0]
    assert names(read(tmp_path / "fog.npy")) == names(read(root / "ImageNet-C" / "fog")) == ("fog",)
    assert "leaves out T2, T3, T4, T5" in read(root / "SSLAD-2D", domains="T1").notes[-1]
    (tmp_path / "fog.npy").write_bytes((tmp_path / "fog.npy").read_bytes()[:-9])
    with pytest.raises(DriftwiseError, match=r"fog\.npy is cut short"):
        read(tmp_path)


def test_imagenet_cs_labels_are_ranks_among_all_classes(root, tmp_path):
    whole, subset = read(root / "ImageNet-C"), read(root / "ImageNet-C", subset=True)
    assert whole.domains[0].labels.tolist() == [0, 0, 1, 1, 2, 2, 4, 4]
    assert subset.domains[0].labels.tolist() == [4, 2, 1, 0]
    assert whole.preprocessing.size is None
    assert {whole.source.image(row, Preprocessing()).shape for row in range(3)} == {(3, 224, 224)}
    (tmp_path / "ids.txt").write_text("n01484850/ILSVRC2012_val_00000005.JPEG\r\n\r\n")
    assert read(root / "ImageNet-C", subset=tmp_path / "ids.txt").domains[0].labels.tolist() == [2]


def test_clad_is_filtered_and_sorted_as_published(root):
    data = read(root / "SSLAD-2D")
    night = data.domains[0]
    assert [(int(item[7:13]), int(item.split("#")[1]) % 5) for item in night.items] == [
        (image, box) for image in (8, 7, 6, 5) for box in (1, 2, 3)
    ]
    assert [domain.group for domain in data.domains] == ["night", "day", "night", "day", "night"]
    assert not set(data.source.items) & set(data.validation.items)
    assert "seeded draw" in data.notes[1]


def test_clad_takes_the_authors_hold_out_and_needs_timestamps(tmp_path):
    folder = miniatures.cladc(tmp_path)
    (folder / "clad_val_positions.txt").write_text("0\n4\n")
    assert list(read(folder).validation.items) == ["HT_VAL_000024_SH_001.jpg#116", "HT_VAL_000028_SH_001.jpg#137"]
    with pytest.raises(DriftwiseError, match=r"no dates and times.*time_annotations\.zip"):
        read(miniatures.cladc(tmp_path, timestamps=False))


@pytest.mark.parametrize(
    ("box", "window"),
    [
        ((100, 200, 41, 21), (95, 185, 145, 235)),
        ((0, 0, 40, 20), (0, 0, 50, 50)),
        ((1240, 780, 40, 20), (1231, 751, 1279, 799)),
        ((0, 0, 1000, 700), (100, 1, 900, 799)),
    ],
)
def test_shifts_window(box, window):
    assert shift_window(Box("", 0, 0, *box), 1280, 800) == window


def test_shifts_labels_follow_its_config_and_its_validation_comes_from_val(tmp_path):
    front = miniatures.shiftc(tmp_path) / "discrete" / "images" / "train" / "front"
    before = read(front)
    assert (len(before.validation), sum(list(SIZES.values())[1:])) == (6, 380_667)
    content = json.loads((front / "det_2d.json").read_text())
    content["config"]["categories"].reverse()
    (front / "det_2d.json").write_text(json.dumps(content))
    assert read(front).domains[0].labels.tolist() == (5 - before.domains[0].labels).tolist()


def test_core50s_objects_are_numbered_by_value_and_its_sessions_can_be_the_source(root):
    data = read(root / "core50_128x128", source_domains="s4,s10,s11")
    assert names(data) == ("s1", "s2", "s3", "s5", "s6", "s7", "s8", "s9")
    assert (len(data.source), sorted(set(data.source.labels))) == (36, [0, 1, 2, 9])


def test_domainnets_classes_come_from_its_lists(tmp_path):
    folder = miniatures.domainnet126(tmp_path)
    assert read(folder).classes[:4] == miniatures.DOMAINNET_CLASSES
    (folder / "sketch_list.txt").unlink()
    with pytest.raises(DriftwiseError, match=r"Put https://.*sketch_list\.txt in"):
        read(folder)


@pytest.mark.parametrize("key", BENCHMARKS)
def test_a_missing_benchmark_says_what_to_get_and_where_to_put_it(tmp_path, key):
    with pytest.raises(DriftwiseError, match=r"https?://") as error:
        locate(key, tmp_path)
    assert str(tmp_path) in str(error.value).splitlines()[-1]
    assert not any(tmp_path.iterdir())
