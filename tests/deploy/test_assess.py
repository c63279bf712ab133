import itertools
from dataclasses import replace
from math import comb

import dense_models
import numpy as np
import pytest
import torch
from pictures import dark_images, save_picture, write_classes, write_frames
from tiny import source_data, stream_data, trained_net
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import driftwise
from driftwise import DriftwiseError
from driftwise.deploy.assess import orders
from driftwise.deploy.assess.calibration import SourceFacts
from driftwise.deploy.assess.comparison import Rows
from driftwise.deploy.assess.conclusion import judge
from driftwise.deploy.assess.exact_interval import net_wins_interval
from driftwise.deploy.assess.field_images import batches_of

NOISY, NOISY_LABELS = (part[13:27].flatten(0, 1) for part in stream_data())
FACTS = SourceFacts(
    images=500, labelled=True, accuracy=0.9, commonest=0.2, copies=500, mistakes=200, classes=tuple(range(10))
)


def assess(data, **options):
    return driftwise.assess(trained_net(), data=data, **{"source": source_data(), **options})


@pytest.fixture(scope="module")
def noisy():
    return assess(NOISY)


def true_accuracies():
    adapter = driftwise.adapt(trained_net(), source=source_data())
    outputs = trained_net()(NOISY), torch.cat([adapter(batch) for batch in NOISY.split(10)])
    return [100 * float((logits.argmax(1) == NOISY_LABELS).double().mean()) for logits in outputs]


def test_a_shift_that_adapting_undoes_gets_adapt(noisy):
    frozen, adapted = true_accuracies()
    assert adapted - frozen > 10 and noisy.verdict == "adapt"
    assert noisy.frozen_interval[0] <= frozen <= noisy.frozen_interval[1]
    assert noisy.gain_interval[0] <= adapted - frozen <= noisy.gain_interval[1]
    assert noisy.adapted_interval[0] < noisy.adapted_accuracy < noisy.adapted_interval[1]
    assert noisy.gain == pytest.approx(noisy.adapted_accuracy - noisy.frozen_accuracy)
    assert 0 <= noisy.gain_interval[0] <= noisy.gain <= noisy.gain_interval[1] <= noisy.disagreement
    assert "Adapt: auto gains about" in noisy.headline


def test_unshifted_images_get_leave():
    result = assess(stream_data()[0][:13].flatten(0, 1))
    assert result.verdict == "leave" and abs(result.gain) <= 1


class Untouchable:
    def __getattribute__(self, name):
        if name != "__class__":
            raise AssertionError("A label was read.")
        return Untouchable


class Trapped(Dataset):
    targets = labels = property(lambda self: pytest.fail("The labels were read."))

    def __len__(self):
        return len(NOISY)

    def __getitem__(self, row):
        return NOISY[row], Untouchable()


def test_no_label_of_the_data_is_read(noisy):
    assert assess(Trapped()) == noisy


@pytest.mark.parametrize(
    "data",
    [
        NOISY.numpy(),
        (NOISY, Untouchable()),
        list(NOISY),
        list(NOISY.split(10)),
        [{"pixel_values": batch, "labels": Untouchable()} for batch in NOISY.split(10)],
        DataLoader(TensorDataset(NOISY, NOISY_LABELS), batch_size=10),
        DataLoader(TensorDataset(NOISY), batch_size=None),
        DataLoader(Trapped(), batch_size=10, collate_fn=lambda items: tuple(zip(*items, strict=True))),
    ],
)
def test_every_form_of_data_gives_the_same_batches(data):
    batches, positions = zip(*batches_of(data, 10), strict=True)
    assert torch.stack(batches).equal(NOISY.unflatten(0, (-1, 10)))
    assert list(itertools.chain(*positions)) == list(range(len(NOISY)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda folder: folder,
        lambda folder: DataLoader(folder, batch_size=7),
        lambda folder: DataLoader(Subset(folder, range(30)) + Subset(folder, range(30, 60)), batch_size=None),
    ],
)
def test_an_image_folder_is_not_taken_one_class_after_the_other(tmp_path, wrap):
    folder = ImageFolder(write_classes(tmp_path, 60), ToTensor())
    batches, positions = zip(*batches_of(wrap(folder), 10), strict=True)
    order = list(itertools.chain(*positions))
    assert sorted(order) == list(range(60))
    assert torch.cat(batches).equal(torch.stack([folder[row][0] for row in order]))
    assert np.mean(np.diff(np.array(folder.targets)[order]) == 0) < 0.4


def test_an_image_folder_without_classes_keeps_its_order(tmp_path):
    write_frames(tmp_path / "camera", range(12))
    assert [row for _, rows in batches_of(ImageFolder(tmp_path, ToTensor()), 10) for row in rows] == list(range(12))


def test_the_labels_of_an_image_folder_are_not_read(tmp_path):
    for number, image in enumerate(NOISY[:40]):
        save_picture(image, tmp_path / "abcde"[NOISY_LABELS[number]] / f"{number}.png")
    plain, trapped = ImageFolder(tmp_path, ToTensor()), ImageFolder(tmp_path, ToTensor())
    trapped.samples = trapped.imgs = [(path, Untouchable()) for path, _ in trapped.samples]
    trapped.targets = trapped.class_to_idx = Untouchable()
    assert assess(trapped) == assess(plain)


def test_labels_for_every_disagreement_give_the_true_gain():
    result = assess(NOISY, label_count=500)
    measured = result.with_labels({position: NOISY_LABELS[position] for position in result.to_label})
    frozen, adapted = true_accuracies()
    assert (measured.gain, *measured.gain_interval) == pytest.approx([adapted - frozen] * 3)
    assert measured.adapted_accuracy - measured.frozen_accuracy == pytest.approx(measured.gain)


def test_labels_overrule_the_estimate_and_gaps_widen_the_interval(noisy):
    against = {each.position: each.frozen for each in noisy.examples[:30]}
    measured = noisy.with_labels(against)
    assert (measured.verdict, measured.labelled) == ("leave", 30) and measured.gain == -noisy.disagreement
    with_gaps = noisy.with_labels(dict(list(against.items())[10:]))
    assert with_gaps.gain_interval[1] > measured.gain_interval[1] and "10 of the first 30" in with_gaps.reasons[0]
    for labels in ({}, {-1: 0}, {noisy.to_label[0]: 5}, {noisy.to_label[0]: "cat"}):
        with pytest.raises(DriftwiseError, match="label"):
            noisy.with_labels(labels)


@pytest.mark.parametrize(("total", "drawn"), [(12, 5), (150, 8)])
def test_the_interval_holds_in_every_population(total, drawn):
    intervals = {net: net_wins_interval(total, drawn, net, net, 0.9) for net in range(-drawn, drawn + 1)}
    samples = [(wins, losses) for wins in range(drawn + 1) for losses in range(drawn + 1 - wins)]
    coverages = [
        sum(
            comb(all_wins, wins) * comb(all_losses, losses) * comb(total - all_wins - all_losses, drawn - wins - losses)
            for wins, losses in samples
            if intervals[wins - losses][0] <= all_wins - all_losses <= intervals[wins - losses][1]
        )
        / comb(total, drawn)
        for all_wins in range(total + 1)
        for all_losses in range(total + 1 - all_wins)
    ]
    assert 0.9 <= min(coverages) < 0.97


def rows(count=400, differ=0.4, frozen=0.5, adapted=0.75, unfamiliar=0.0, novelty=1.0, revised=0.0, less_alike=0.0):
    steps = np.arange(count)
    columns = (steps < differ * count, frozen, adapted, unfamiliar, novelty, revised, less_alike, steps % 5, steps % 5)
    return Rows(*(np.broadcast_to(column, count).astype(np.float32) for column in columns))


def judged(given, facts=FACTS, task="classification"):
    return judge(given, facts, "auto", task, 5)


def test_the_verdict_follows_the_lead():
    verdicts = [judged(rows(adapted=value)).verdict for value in (0.75, 0.5, 0.25)]
    assert verdicts == ["adapt", "unsure", "leave"]
    verdicts = [judged(rows(adapted=value), None, "segmentation").verdict for value in (0.75, 0.5, 0.25)]
    assert verdicts == ["adapt", "unsure", "leave"]


def test_answers_that_the_scores_cannot_judge_do_not_count_as_losses():
    result = judged(rows(adapted=0.25, revised=1))
    assert result.gain > 0 and result.verdict != "leave"


def test_a_frozen_model_that_has_collapsed_into_one_class_does_not_win_by_its_scores():
    spread = rows(differ=0.8, frozen=0.7, adapted=0.6)
    assert judged(spread).gain < 0
    assert judged(replace(spread, frozen_class=np.zeros(400))).verdict == "adapt"


def test_higher_scores_do_not_count_if_the_features_move_away_from_the_source():
    assert judged(rows(less_alike=1)).verdict == "unsure"
    assert judged(rows(adapted=0.25, less_alike=1)).verdict == "leave"


def test_repeats_of_a_picture_add_no_evidence():
    once, repeated = judged(rows()), judged(rows(count=4000, novelty=0.1))
    assert repeated.gain_interval == pytest.approx(once.gain_interval, abs=0.01)


@pytest.mark.parametrize(
    ("given", "facts", "reason", "verdict"),
    [
        (rows(count=60), {}, "60 images are too few", "unsure"),
        (rows(novelty=0.05), {}, "count as about 20", "unsure"),
        (rows(unfamiliar=1), {}, "unlike any", "unsure"),
        (rows(), {"images": 20}, "20 source images are too few", "unsure"),
        (rows(), {"mistakes": 3}, "too little to calibrate", "unsure"),
        (rows(), {"accuracy": 0.3}, "only 30%", "unsure"),
        (rows(), {"labelled": False}, "have no labels", "adapt"),
        (rows(), {"classes": (0,)}, "of every class", "unsure"),
    ],
)
def test_weak_evidence_widens_the_interval_and_says_why(given, facts, reason, verdict):
    usual, result = judged(rows()), judged(given, replace(FACTS, **facts))
    assert not usual.reasons and reason in " ".join(result.reasons) and result.verdict == verdict
    assert np.ptp(result.adapted_interval) > np.ptp(usual.adapted_interval)


def test_one_answer_for_every_image_may_be_right_or_broken():
    result = judged(replace(rows(differ=0, frozen=0.95, adapted=0.95), adapted_class=np.zeros(400)))
    assert result.adapted_interval[0] < 20 and result.adapted_interval[1] > 95 and "one class" in result.reasons[0]


def test_a_dead_camera_gets_unsure():
    result = assess(torch.zeros(100, 3, 12, 12))
    assert result.verdict == "unsure" and "blank" in " ".join(result.reasons)


def test_without_estimates_the_disagreement_still_bounds_the_gain():
    result = assess(NOISY, method="bn1", source=None)
    assert (result.verdict, result.adapted_accuracy) == ("unsure", None)
    assert result.gain_interval == (-result.disagreement, result.disagreement)
    assert result.with_labels({position: NOISY_LABELS[position] for position in result.to_label}).verdict == "adapt"


def test_images_with_nan_are_left_out_and_positions_still_count_them():
    spoilt = torch.cat([torch.full((10, 3, 12, 12), torch.nan), dark_images()])
    result, clean = (assess(data, method="bn1", source=None) for data in (spoilt, dark_images()))
    assert (result.images, result.left_out) == (100, 10)
    assert result.to_label == [position + 10 for position in clean.to_label]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("field/", {}, "use `driftwise assess`"),
        (["a.png"], {}, "with tensors as images"),
        ([], {}, "no image to assess"),
        (NOISY * 255, {}, "Divide 0–255 images"),
        (NOISY, {"label_count": 0}, "label count"),
        (NOISY, {"batch_size": 0}, "batch size"),
        (NOISY, {"colour": 1}, "colour"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(data, options, message):
    with pytest.raises(DriftwiseError, match=message):
        assess(data, source=None, **options)


@pytest.mark.parametrize(
    "head", [nn.Linear(16, 1), nn.Sequential(nn.Unflatten(1, (16, 1)), nn.Conv1d(16, 5, 1), nn.Flatten())]
)
def test_other_heads_and_unlabelled_source_images_get_estimates(head):
    model = trained_net()
    model.fc = head
    result = driftwise.assess(model, source=source_data()[0][:60], data=NOISY[:30])
    assert 0 <= result.adapted_interval[0] <= result.adapted_accuracy <= result.adapted_interval[1] <= 100


@pytest.mark.parametrize("kind", ["fcn", "retinanet"])
def test_a_dense_model_gets_a_verdict_and_no_accuracy(kind):
    images = dense_models.pictures(10, 32, 32)
    same = driftwise.assess(dense_models.build(kind), data=images, method="source", batch_size=1)
    assert (same.disagreement, same.adapted_accuracy, same.to_label) == (0, None, [])
    assert same.verdict == {"fcn": "leave", "retinanet": "unsure"}[kind]  # The untrained detector finds nothing.
    result = driftwise.assess(dense_models.build(kind), source=images[:4], data=list(0.2 * images), batch_size=2)
    assert result.images == 10 and result.task != "classification" and result.gain is None


def test_labels_measure_the_accuracy_too(noisy):
    measured = noisy.with_labels({position: int(NOISY_LABELS[position]) for position in noisy.to_label})
    assert measured.accuracy_is_measured and "Measured accuracy" in str(measured)
    for truth, (low, high) in zip(
        true_accuracies(), (measured.frozen_interval, measured.adapted_interval), strict=True
    ):
        assert low - 5 <= truth <= high + 5 and high - low < 35


def test_a_great_loss_comes_first_whatever_the_verdict(noisy):
    fallen = replace(
        noisy, verdict="leave", gain=0.0, source_accuracy=91.0, frozen_accuracy=42.0, adapted_accuracy=42.0
    )
    first = fallen.headline.split(". ")[0]
    assert "retrain" in first and "91% to about 42%" in first and "Leave the model as it is" not in fallen.headline
    assert replace(fallen, source_accuracy=50.0).headline.startswith("Leave")


def test_an_unfit_source_is_doubted():
    images, labels = source_data()
    for source, cause in (
        ((images[labels < 2], labels[labels < 2]), "2 of the model's 5"),
        ((images, 4 - labels), "only"),
    ):
        result = assess(NOISY, source=source)
        assert result.verdict == "unsure" and any(cause in reason for reason in result.reasons)


def test_a_detector_that_finds_nothing_is_doubted():
    zeros = np.zeros(20, np.float32)
    result = judge(
        Rows(zeros, zeros, zeros, zeros, zeros + 1, zeros, zeros, zeros - 1, zeros - 1), None, "auto", "detection", 3
    )
    assert result.verdict == "unsure" and "finds next to nothing" in result.reasons[-1]


def test_orders_that_disagree_give_no_verdict(monkeypatch):
    verdicts = iter(["adapt", "leave", "adapt"])
    conclude = orders.conclude
    monkeypatch.setattr(orders, "conclude", lambda again: replace(conclude(again), verdict=next(verdicts)))
    result = assess(NOISY)
    assert result.verdict == "unsure" and "adapt, adapt, leave, adapt" in result.reasons[0]
