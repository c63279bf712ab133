import numpy as np
import pytest
from torchvision.models import ResNet50_Weights

from driftwise.data import read, read_class_names
from driftwise.data.classes import imagenet_classes
from driftwise.errors import DriftwiseError

TORCHVISION_NAMES = ResNet50_Weights.IMAGENET1K_V1.meta["categories"]


@pytest.fixture
def matched(tmp_path):
    def match(labels, model_names, count=None):
        np.savez(tmp_path / "set.npz", images=np.zeros((len(labels), 4, 4), np.uint8), labels=labels)
        return read(tmp_path / "set.npz").for_model(model_names, count or len(model_names))

    return match


@pytest.mark.parametrize(
    ("labels", "model_names", "count", "outputs"),
    [
        (["cat", "Sea_Lion"], ["sea lion", "dog", "cat"], 3, [2, 0]),
        (["a", "A"], ["A", "a"], 2, [1, 0]),
        (["puma"], ["dog", "cougar, puma"], 2, [1]),
        (["10", "2"], None, 12, [10, 2]),
        (["01", "3"], ["1", "2", "3"], 3, [0, 2]),
        ([1, 3], ["1", "2", "3"], 3, [0, 2]),
        ([2, 0], ["x", "y", "z"], 3, [2, 0]),
        (["dog", "cat"], ["LABEL_0", "LABEL_1"], 2, [1, 0]),
        (["good", "bad"], None, 1, [1, 0]),
        (["n01443537", "n15075141"], None, 1000, [1, 999]),
        (["n02012849", "n03126707", "Carassius auratus", "tench"], TORCHVISION_NAMES, 1000, [134, 517, 1, 0]),
        (["great_white_shark", "tiger"], list(imagenet_classes()), 1000, [2, 292]),
    ],
)
def test_classes_are_matched(matched, labels, model_names, count, outputs):
    assert matched(labels, model_names, count).domains[0].labels.tolist() == outputs


def test_matching_by_position_is_never_silent(matched):
    assert "by position: 0 cat, 1 dog" in matched(["dog", "cat"], None, 2).notes[0]


@pytest.mark.parametrize(
    ("labels", "model_names", "count", "message"),
    [
        (["cat", "dog"], None, 3, "2 classes .* and the model 3.*--classes"),
        (["cat", "dgo"], ["cat", "dog"], 2, "no class called 'dgo'"),
        (["1", "2"], None, 2, "class 2 is out of range"),
        ([0, 5], None, 5, r"label 5 of set.npz#1 is out of range"),
        (["crane"], None, 1000, "134 or 517"),
        (["tench"], [f"part{number}" for number in range(1000)], 1000, "no class called 'tench'"),
        (["cat"], ["cat", "dog"], 3, "3 classes, but 2 names"),
    ],
)
def test_classes_that_do_not_match_are_refused(matched, labels, model_names, count, message):
    with pytest.raises(DriftwiseError, match=message):
        matched(labels, model_names, count)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "cat\nsea lion\n747\n"),
        ("names.txt", "\ufeff# mine\r\n cat \r\n\r\nsea\xa0lion\r\n747"),
        ("names.txt", "cat, sea lion, 747\n"),
        ("names.txt", "1 sea lion\n0 cat\n2: 747\n"),
        ("names.csv", 'Name,\ncat,\n"sea lion",\n747,\n'),
        ("names.csv", "My classes\nname;index;note\ncat;0.0;x\nsea lion;1.0;y\n747;2.0;z\n;;\n"),
        ("names.json", '["cat", "sea lion", "747"]'),
        ("names.json", '{"2": "747", "0": "cat", "1": "sea lion"}'),
        ("names.json", '{"747": 2, "cat": 0, "sea lion": 1}'),
    ],
)
def test_class_names_read_the_same_however_they_were_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_names(tmp_path / name) == read_class_names("cat, sea lion,747") == ("cat", "sea lion", "747")


def test_imagenets_usual_list_keeps_ids_and_synonyms(tmp_path):
    (tmp_path / "words.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish\n")
    assert read_class_names(tmp_path / "words.txt") == ("n01440764, tench, Tinca tinca", "n01443537, goldfish")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("a.txt", "\n", "no class names"), ("a.txt", "1 cat\n2 dog\n", "0 to 1"), ("a.json", "[cat]", "line 1")],
)
def test_bad_class_files_are_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DriftwiseError, match=message):
        read_class_names(tmp_path / name)
