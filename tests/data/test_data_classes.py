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


@pytest.mark.parametrize("typed", ["caf\xe9,sea\xa0lion", "cafe\u0301, sea  lion", "caf\xe9,\u3000sea\tlion"])
def test_typed_names_are_spelled_as_those_in_a_file_are(typed):
    assert read_class_names(typed) == ("café", "sea lion")


def test_imagenets_usual_list_keeps_ids_and_synonyms(tmp_path):
    (tmp_path / "words.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish\n")
    assert read_class_names(tmp_path / "words.txt") == ("n01440764, tench, Tinca tinca", "n01443537, goldfish")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("a.txt", "\n", "no class names"), ("a.txt", "1 cat\n3 dog\n", "without a gap"), ("a.json", "[cat]", "line 1")],
)
def test_bad_class_files_are_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DriftwiseError, match=message):
        read_class_names(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("id,group,name,colour\n0,,cat,red\n1,pets,dog,blue\n", ""),
        ("name,colour\ncat,red\ndog,blue\n", ""),
        ("label;category;count\n1;dog;70\n0;cat;50\n", ":category"),
        ("#,name\n1,dog\n0,cat\n", ""),
        ("id,title\n0,cat\n1,dog\n", ":title"),
        ("cat\t0\ndog\t1\n", ""),
        ("id,title,count\n0,cat,5\n1,dog,7\n", ":title"),
        ("name;Short Name\nFelis;cat\nCanis;dog\n", ":short_name"),
    ],
)
def test_a_tables_names_come_from_one_column(tmp_path, text, column):
    (tmp_path / "names.csv").write_text(text)
    assert read_class_names(f"{tmp_path}/names.csv{column}") == ("cat", "dog")


@pytest.mark.parametrize("text", ["cat\nlabel\n", "0,cat\n1,label\n", "cat,0\nlabel,1\n", "cat,label\n"])
def test_a_class_may_be_called_as_a_heading_is(tmp_path, text):
    (tmp_path / "names.txt").write_text(text)
    assert read_class_names(tmp_path / "names.txt") == ("cat", "label")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,title,count\n0,cat,5\n1,dog,7\n", "which column.*a.csv:HEADING"),
        ("a.csv", "title,colour\ncat,red\ndog,blue\n", "which column"),
        ("a.csv", "label;category;count\n1;dog;70\n0;cat;50\n", "which column"),
        ("a.txt", "0,cat\n1,dog\n2,\n", "no empty name"),
        ("a.csv", "id,count\n0,1500\n1,30\n", "which column"),
        ("a.csv", "id,name\n", "no class names"),
        ("a.csv", "0,cat,5\n1,label,7\n2,dog,3\n", "which column"),
        ("a.csv", "id\n0\n1\n", "which column"),
        ("a.txt", "0,cat,5\n1,dog,7\n", "which column"),
        ("a.csv", "id,name,count\n,,pieces\n0,cat,5\n1,dog,7\n", "line 2"),
        ("a.csv", "id,name,count\nno.,text,pieces\n0,cat,5\n1,dog,7\n", "line 2"),
        ("a.csv", "id,name,colour\n0,cat,red\n1,,blue\n", "line 3, has an empty"),
        ("a.csv", 'id,name,note\n0,cat,"big\n1,dog,x\n', "line 2: a quote"),
        ("a.csv", "id,rank,name\n0,1,cat\n1,0,dog\n", "several columns"),
        ("a.csv", "id,name\n2,cat\n3,dog\n", "from 0 or 1"),
        ("a.json", '{"0": "cat", "1": "dog", "1": "fox"}', "key twice"),
        ("data.yaml", "nc: 2\nnames: [cat, dog]\n", "one name a line"),
    ],
)
def test_an_ambiguous_class_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DriftwiseError, match=message):
        read_class_names(tmp_path / name)
