import time
from collections import Counter

import imagecorruptions
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import pixels
from PIL import Image

from driftwise.data import CORRUPTIONS, Data, Domain, Preprocessing, read
from driftwise.data.domain import generator
from driftwise.errors import DriftwiseError


def domains(size, names="abc", load=lambda index: Image.new("RGB", (2, 2), (index % 256, 0, 0))):
    labels = np.arange(size) % 4
    return Data(tuple(Domain(name, labels, [f"{name}{row}" for row in range(size)], load) for name in names)).select()


def rows(stream):
    return [segment.rows.tolist() for segment in stream.segments]


def test_batches_stay_within_a_domain_and_keep_image_label_and_name_together():
    stream = domains(7, "ab").stream("shuffled")
    batches = list(stream.batches(3, Preprocessing()))
    assert [(batch.domain, len(batch.images)) for batch in batches] == [(n, k) for n in "ab" for k in (3, 3, 1)]
    assert (stream.count_batches(3), len(stream)) == (6, 14)
    for batch in batches:
        indices = (batch.images[:, 0, 0, 0] * 255).round().long()
        assert batch.items == tuple(f"{batch.domain}{index}" for index in indices)
        assert torch.equal(batch.labels, indices % 4)


@given(
    steps=st.lists(st.sampled_from(["given", "shuffled", "runs:3", "gradual", "mixed", "laps:2"]), max_size=4),
    size=st.integers(1, 12),
    start=st.integers(0, 9),
)
def test_orders_compose_lose_nothing_and_resume(steps, size, start):
    def items(start):
        stream = domains(size).stream(",".join(steps), seed=3)
        return [batch.items for batch in stream.batches(4, Preprocessing(), start)]

    counts = Counter(item for batch in items(0) for item in batch)
    assert (len(counts), set(counts.values())) == (3 * size, {2 ** steps.count("laps:2")})
    assert items(start) == items(0)[start:]


def test_an_order_depends_on_the_seed_but_not_on_the_other_domains():
    data = domains(30)
    assert rows(data.stream("shuffled", 1)) != rows(data.stream("shuffled", 2))
    assert [row + 60 for row in rows(data.select("c").stream("shuffled"))[0]] == rows(data.stream("shuffled"))[2]
    assert rows(data.stream("shuffled,first:5")) == [own[:5] for own in rows(data.stream("shuffled"))]


def test_laps_repeat_what_comes_before_and_are_rearranged_by_what_comes_after():
    same, fresh = (rows(domains(30, "a").stream(order)) for order in ("shuffled,laps:2", "laps:2,shuffled"))
    assert same[0] == same[1] == fresh[0] != fresh[1]
    assert [segment.lap for segment in domains(3, "ab").stream("laps:2").segments] == [0, 0, 1, 1]


def test_runs_have_the_mean_length_asked_for():
    stream = domains(20_000, "a").stream("runs:30")
    changes = np.count_nonzero(np.diff(stream.labels[stream.segments[0].rows]))
    # One run in four is followed by another of the same class.
    assert 20_000 / changes == pytest.approx(30 * 4 / 3, rel=0.12)


def test_skewed_shares_fall_by_the_ratio():
    stream = domains(320, "a").stream("skewed:0.5")
    assert np.bincount(stream.labels[stream.segments[0].rows]).tolist() == [80, 40, 20, 10]


def test_gradual_change_brings_in_the_next_domain_little_by_little():
    second = np.concatenate(rows(domains(2000, "ab").stream("gradual"))) >= 2000
    shares = second.reshape(8, -1).mean(1)
    assert shares[0] == 0 < shares[2] < shares[3] < 0.5 < shares[4] < shares[5] < shares[7] == 1


def test_mixing_keeps_each_domains_own_order():
    (batch,) = domains(20).stream("mixed").batches(60, Preprocessing())
    assert (batch.domain, set(batch.origins[:20])) == ("mixed", set("abc"))
    assert [item for item in batch.items if item[0] == "b"] == [f"b{row}" for row in range(20)]


def test_an_order_from_a_file_follows_its_domains_through_a_selection(tmp_path):
    np.savez(tmp_path / "orders.npz", mine=[[0, 1], [2, 3], [4, 0]], other=[9])
    batches = domains(5).select("c,a").stream(f"{tmp_path}/orders.npz:mine").batches(9, Preprocessing())
    assert [batch.items for batch in batches] == [("c4", "c0"), ("a0", "a1")]
    for data, key, message in (
        (domains(5), ":other", "0 to 4"),
        (domains(5, "ab"), ":mine", "3 rows for 2"),
        (domains(5), "", "mine, other"),
    ):
        with pytest.raises(DriftwiseError, match=message):
            data.stream(f"{tmp_path}/orders.npz{key}")


def test_the_real_stream_follows_its_file(shared_data):
    folder = shared_data / "cifar10"
    stream = read(folder / "corrupted").stream(f"{folder}/orders.npz:corrupted_bursty")
    batch = next(stream.batches(10, Preprocessing(), start=9 * 150))
    chosen, fog = np.load(folder / "orders.npz")["corrupted_bursty"][9, :10], np.load(folder / "corrupted" / "fog.npz")
    assert (batch.domain, batch.labels.tolist()) == ("fog", fog["labels"][chosen].tolist())
    assert torch.equal(batch.images, torch.from_numpy(fog["images"][chosen]).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(
    "order", ["random", "runs:0", "skewed:2", "laps", "laps:1.5", "laps:1e9", "first:nan", "mixed:2"]
)
def test_a_bad_order_is_named(order):
    with pytest.raises(DriftwiseError, match=f"order '{order}'"):
        domains(4).stream(order)


def test_only_a_few_batches_are_loaded_ahead():
    loads = []
    data = domains(1000, "a", lambda index: loads.append(index) or Image.new("RGB", (2, 2)))
    batches = data.stream().batches(1, Preprocessing())
    assert not loads
    next(batches)
    time.sleep(0.05)
    assert 1 <= len(loads) <= 6


def test_images_of_different_sizes_ask_for_a_size():
    data = domains(2, "a", lambda index: Image.new("RGB", (4 + index, 4)))
    with pytest.raises(DriftwiseError, match=r"a0 is 4×4 and a1 5×4.*--size"):
        next(data.stream().batches(2, Preprocessing()))


def photos(size=(32, 32)):
    return domains(2, ["photos"], lambda index: Image.fromarray(pixels(0, size)))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_is_the_packages_own_and_leaves_the_global_generator_alone(name):
    (domain,) = photos().corrupted(f"{name}:3", seed=5).domains
    np.random.seed(0)
    ours = domain.image(0, Preprocessing())
    assert np.random.random() == np.random.RandomState(0).random()
    np.random.seed(seed := int(generator(5, name, 3, "photos0").integers(2**31)))
    own_seed = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
    theirs = imagecorruptions.corrupt(pixels(0), 3, name, **own_seed)
    assert torch.equal(ours, Preprocessing()(Image.fromarray(theirs)))


def test_noise_differs_by_image_and_seed_and_is_added_after_resizing():
    def noisy(index, seed):
        return photos((200, 200)).corrupted("gaussian_noise", seed).domains[0].image(index, Preprocessing(size=32))

    assert torch.equal(noisy(0, 0), noisy(0, 0))
    assert min((noisy(0, 0) - noisy(1, 0)).std(), (noisy(0, 0) - noisy(0, 1)).std()) > 0.3


def test_corruptions_name_their_domains_and_take_small_images():
    data = photos((12, 12)).corrupted("clean, Noise:2, fog:2-1, clean")
    assert [domain.name for domain in data.domains] == ["clean", *CORRUPTIONS[:3], "fog-2", "fog-1", "clean (2)"]
    assert {batch.images.shape for batch in data.stream().batches(2, Preprocessing())} == {(2, 3, 12, 12)}
    for text, message in (("rain", "no corruption 'rain'"), ("fog:6", "1 to 5")):
        with pytest.raises(DriftwiseError, match=message):
            photos().corrupted(text)
