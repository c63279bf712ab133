import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from driftwise.evaluation.metrics import Column, Scores, Tally, paired_error, spread, windowed


def tally(labels, predictions, confidences=None):
    return Tally().add(labels, predictions, confidences or [1.0] * len(labels))


def scoring(accuracy, images=1000):
    right = round(images * accuracy / 100)
    return tally([0] * images, [0] * right + [1] * (images - right))


@pytest.fixture
def two_domains():
    day = tally([0, 0, 0, 1], [0, 0, 0, 0])  # recalls 1 and 0
    night = tally([0, 1, 1, 1, 1, 2], [1, 1, 1, 0, 0, 0])  # recalls 0, 1/2 and 0
    return Scores({Column("day"): day, Column("night"): night}, night=("night",))


def test_accuracy_pools_images_and_the_column_mean_does_not(two_domains):
    assert two_domains.accuracy == pytest.approx(100 * 5 / 10)
    assert two_domains.column_mean == pytest.approx((75 + 100 / 3) / 2)
    assert two_domains.forget_rate is None


def test_amca_averages_the_classes_present_then_the_domains(two_domains):
    assert two_domains.amca == pytest.approx((50 + 50 / 3) / 2)


def test_day_and_night_pool_their_domains():
    columns = {Column("a"): scoring(90, 300), Column("b"): scoring(40, 100), Column("c"): scoring(50, 100)}
    assert Scores(columns, night=("b",)).day_and_night() == pytest.approx((100 * 320 / 400, 40))
    assert Scores(columns).day_and_night() is None
    assert Scores(columns).day_and_night(["a", "b", "c"]) is None


def test_calibration_error_weighs_each_band_by_its_images():
    # Three answers near 0.9 with two right, and one right answer at 0.5: (|2.7 - 2| + |0.5 - 1|) / 4.
    assert tally([0, 0, 0, 0], [0, 0, 1, 0], [0.89, 0.9, 0.91, 0.5]).calibration_error == pytest.approx(30)
    assert tally([0, 1], [0, 1], [1.0, 1.0]).calibration_error == 0


def test_an_unanswered_image_is_wrong():
    unanswered = tally([0, 0], [0, -1], [1.0, np.nan])
    assert (unanswered.accuracy, unanswered.calibration_error) == (50, 0)


def test_a_window_counts_images_not_batches():
    assert windowed([10, 0, 2, 5], [10, 10, 2, 10], 2) == pytest.approx([1, 10 / 20, 2 / 12, 7 / 12])
    assert windowed([1, 0], [1, 1], 5) == pytest.approx([1, 0.5])


def test_spread_over_seeds():
    assert spread([1, 2, 6]) == pytest.approx((3, 7**0.5))
    assert (f"{spread([1, 2, 6]):+.2f}", f"{spread([4])}") == ("+3.00 ± 2.65", "4.0")


def test_paired_error_is_that_of_the_mean_difference():
    # The differences are 1, 1, -1, 0: their variance is 3/4 - 1/16.
    ours, theirs = np.array([True, True, False, True]), np.array([False, False, True, True])
    assert paired_error(ours, theirs) == pytest.approx(100 * (11 / 16 / 4) ** 0.5)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.floats(0, 1)), min_size=2), st.data())
def test_adding_up_pieces_equals_counting_at_once(rows, data):
    cut = data.draw(st.integers(1, len(rows) - 1))
    whole, start, end = (Tally().add(*zip(*part, strict=True)) for part in (rows, rows[:cut], rows[cut:]))
    for metric in ("images", "accuracy", "mean_class_accuracy", "calibration_error"):
        assert getattr(start + end, metric) == pytest.approx(getattr(whole, metric))


@pytest.mark.parametrize(
    ("row", "mean"),
    [
        ([97.9, 98.2, 97.5, 92.5, 93.6, 94.1, 94.0, 93.5, 91.5, 89.1, 89.3, 90.6, 89.1, 90.7], 93.5),  # Source
        ([89.6, 88.8, 87.5, 84.6, 83.3, 81.2, 85.0, 80.7, 80.2, 78.0, 77.0, 76.1, 75.7, 77.6], 82.7),  # TENT
    ],
)
def test_the_mean_of_ar_tta_table_3(row, mean):
    sizes = [41253, 20497, 59457, 38590, 29543, 19985, 9901, 26677, 20258, 28639, 18068, 9471, 32864, 25464]  # A.5
    scores = Scores({Column(str(n)): scoring(accuracy, sizes[n]) for n, accuracy in enumerate(row)})
    assert scores.accuracy == pytest.approx(mean, abs=0.05)
    assert scores.column_mean != pytest.approx(mean, abs=0.3)


@pytest.mark.parametrize(
    ("row", "mean", "forget_rate"),
    [
        ([100.0, 68.8, 68.0, 71.5, 73.3, 67.5, 55.8, 73.9, 71.3, 98.1], 74.8, 1.9),  # Table 4, TENT
        ([97.8, 65.0, 57.6, 53.3, 93.6], 73.5, 4.2),  # Table 6, CoTTA
    ],
)
def test_the_mean_and_forget_rate_of_kerssies(row, mean, forget_rate):
    targets = {Column(str(n)): scoring(accuracy, 1000 * (n + 1)) for n, accuracy in enumerate(row[1:-1])}
    scores = Scores({Column("s", 0, True): scoring(row[0]), **targets, Column("s", 1, True): scoring(row[-1])})
    assert (round(scores.column_mean, 1), round(scores.forget_rate, 1)) == (mean, forget_rate)
    assert "s" not in scores.domains
