import csv
import json

import pytest
import torch
from pictures import MODEL, save_picture, write_classes
from servers import make_service, png, serving
from tiny import source_data, stream_data, trained_net

import driftwise
from driftwise.checks import _TraceOnly
from driftwise.cli import main
from driftwise.core.state import state_of
from driftwise.deploy.adaptation import Adaptation
from driftwise.methods.auto.taught_labels import _credibility

IMAGES, TRUE = source_data()
# At this site, two of the classes go by each other's names.
LABELS = torch.tensor([1, 0, 2, 3, 4])[TRUE]


def answers(adapter, images=IMAGES[100:], **options):
    return torch.cat([adapter(batch, **options) for batch in images.split(10)])


def accuracy(logits):
    return float((logits.argmax(1) == LABELS[100:]).float().mean())


def taught(count=60, **options):
    adapter = driftwise.adapt(trained_net(), label_memory=False)
    adapter.teach(IMAGES[:count], LABELS[:count], **options)
    return adapter


def test_labels_mend_what_no_unlabelled_image_shows():
    assert accuracy(answers(taught())) > accuracy(answers(taught(0))) + 0.2


def test_each_stream_keeps_its_own_labels_through_files(tmp_path):
    adapter = taught(stream="yard")
    adapter.streams["yard"].save(tmp_path / "yard.state")
    adapter.save(tmp_path / "all.state")
    (fresh := taught(0)).streams.load("yard", tmp_path / "yard.state")
    expected = answers(taught())
    for each in (adapter.copy(), driftwise.load(tmp_path / "all.state", trained_net()), fresh):
        assert torch.allclose(answers(each, stream="door"), answers(taught(0)), atol=1e-5)
        assert torch.allclose(answers(each, stream="yard"), expected, atol=1e-4)
    (unnamed := taught()).reset()
    assert torch.equal(answers(unnamed), answers(taught(0)))


def test_the_state_is_bounded():
    adapter, sizes = taught(200), []
    for _ in range(2):
        adapter.teach(IMAGES, LABELS)
        sizes.append(sum(tensor.numel() for tensor in state_of(adapter).values()))
    assert sizes[0] == sizes[1]


def test_labels_only_of_mistakes_change_no_answer():
    adapter, untaught = taught(0), taught(0)
    wrong = answers(adapter, IMAGES[:100]).argmax(1) != LABELS[:100]
    answers(untaught, IMAGES[:100])
    with pytest.warns(driftwise.DriftwiseWarning, match="of mistakes"):
        adapter.teach(IMAGES[:100][wrong], LABELS[:100][wrong])
    assert torch.allclose(answers(adapter), answers(untaught), atol=1e-5)


def test_without_a_shift_labels_must_prove_their_gain():
    def trust(labels, **options):
        adapter = driftwise.adapt(trained_net(), **options)
        answers(adapter, IMAGES)
        adapter.teach(IMAGES[:60], labels[:60])
        return float(adapter.taught.trust)

    source = {"source": (IMAGES, TRUE)}
    assert trust(TRUE, **source) < trust(TRUE) - 0.4
    assert trust(LABELS, **source) > 0.7


def test_a_label_that_all_else_contradicts_counts_for_less():
    alike = torch.ones(6, 6) + 0.3 * torch.eye(6)
    truth = torch.eye(2)[[0, 0, 0, 0, 0, 1]]
    credibility = _credibility(alike, torch.tensor([0.9, 0.1]).expand(6, 2), truth)
    assert credibility[:5].min() > 0.8 and credibility[5] < 0.1


def test_labels_fade_in_another_condition_and_return_with_theirs():
    adapter = taught()
    answers(adapter, 0.1 * IMAGES[:60])
    assert adapter.label_weights().mean() < 0.05
    answers(adapter)
    assert adapter.label_weights().mean() > 0.2


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES[:2], [0, 5], "no class 5.*0 to 4"),
        (IMAGES[:2], [0], "2 images and 1 labels"),
        (IMAGES[:2], ["a", "b"], "not numbers"),
        (IMAGES[:2] * torch.nan, [0, 1], "Image 0 has NaN"),
    ],
)
def test_a_refused_lesson_changes_nothing(images, labels, message):
    adapter = taught(20)
    with pytest.raises(driftwise.DriftwiseError, match=message):
        adapter.teach(images, labels, "new")
    assert not adapter.streams and torch.equal(answers(adapter), answers(taught(20)))


def test_other_methods_and_tasks_refuse():
    segmenter = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)).eval()
    others = [(trained_net(), {"method": "tent"}), (trained_net(), {"multilabel": True}), (segmenter, {})]
    for model, options in others:
        with pytest.raises(driftwise.DriftwiseError, match="single-label classifier"):
            driftwise.adapt(model, **options).teach(IMAGES[:2], [0, 1])


def test_the_server_stores_a_label_before_it_replies(tmp_path):
    with serving(tmp_path, how=Adaptation()) as client:
        assert client("POST", "/streams/yard/teach?class=B", png(IMAGES[0])) == (200, {"taught": "yard", "class": "B"})
        for query, body, cause in (
            ("class=z", png(IMAGES[0]), "a, b"),
            ("class=a", b"?", "no image"),
            ("", b"", "once"),
        ):
            status, reply = client("POST", f"/streams/door/teach?{query}", body)
            assert status == 400 and cause in reply["error"]
        restarted = make_service(tmp_path, how=Adaptation()).adapter
    assert list(restarted.streams) == ["yard"]
    assert restarted.stream_states["yard"].current["stages.taught.labels"].tolist() == [1]


def test_predict_learns_from_folders_and_from_the_sheet_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in range(40):
        save_picture(IMAGES[100 + number], tmp_path / f"field/{number}.png")
    model = [*MODEL, "--classes", "a,b,c,d,e", "--data", "field"]
    assert main(["assess", *model, "--out", "check", "--label-count", "12"]) == 0
    rows = list(csv.DictReader((sheet := tmp_path / "check/to-label.csv").open(encoding="utf-8-sig")))
    lines = [f"{row['number']};{row['item']};{'abcde'[LABELS[100 + int(row['item'][:-4])]]}" for row in rows]
    sheet.write_text("\n".join(["number;item;label", *lines]))
    flags = ["predict", *model, "--out", "rows.jsonl", "--state", "a.state", "--top", "2", "--teach"]
    for given, count in ((sheet, 12), (sheet, 0), (write_classes(tmp_path / "labelled", 20), 20)):
        assert main([*flags, str(given)]) == 0 and f"taught {count} new" in capsys.readouterr().out
    assert driftwise.load("a.state", trained_net()).taught.count == 32
    row = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])
    assert row["top_classes"][0] == row["class"] and row["top_probabilities"][1] <= row["confidence"]


def test_health_says_how_far_accuracy_has_fallen():
    adapter = driftwise.adapt(trained_net(), "source", source=source_data(), monitor=True)
    answers(adapter, stream_data()[0][:13].flatten(0, 1))
    clean = adapter.health.accuracy_drop
    answers(adapter, stream_data()[0][13:27].flatten(0, 1))
    assert abs(clean) < 8 and adapter.health.accuracy_drop > clean + 5


def test_pieces_that_were_traced_before_the_first_label_still_serve():
    traced, plain = taught(0), taught(0)
    traced.executor = _TraceOnly(compile=True)
    for adapter in (traced, plain):
        answers(adapter, IMAGES[:20])
        adapter.teach(IMAGES[:60], LABELS[:60])
    assert torch.allclose(answers(traced, IMAGES[100:120]), answers(plain, IMAGES[100:120]), atol=1e-4)


def test_a_class_that_the_model_rules_out_stays_ruled_out():
    (model := trained_net()).fc.bias.data[4] = -torch.inf
    adapter = driftwise.adapt(model, source=(IMAGES[TRUE < 4], TRUE[TRUE < 4]), guard=True)
    adapter.teach(IMAGES[:60][TRUE[:60] < 4], LABELS[:60][TRUE[:60] < 4])
    logits = answers(adapter)
    assert logits[:, :4].isfinite().all() and logits[:, 4].isneginf().all() and adapter.health.rollbacks == 0
