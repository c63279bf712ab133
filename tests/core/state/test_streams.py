import pytest
import torch
from released_methods import EditsItsHead, MeanTeacher
from state_headers import as_released
from tiny import source_data, stream_data, trained_net
from torch.utils.data import DataLoader, TensorDataset

import driftwise
from driftwise import DriftwiseError
from driftwise.core import Source
from driftwise.core.state import Scope, Stored, migrations
from driftwise.core.state.layout import declarations
from driftwise.methods import METHODS, ROID

BATCHES, _ = stream_data()
CAMERAS = {"clean": BATCHES[:12], "noisy": BATCHES[14:26], "dark": BATCHES[28:]}


def make(method="tent", **options):
    return driftwise.adapt(trained_net(), method, **{"source": source_data(), **options})


@pytest.mark.parametrize("method", ["auto", "bn1", "tent", EditsItsHead, MeanTeacher])
def test_interleaved_streams_give_the_logits_and_health_of_separate_adapters(method):
    shared, alone = make(method, guard=True), {name: make(method, guard=True) for name in CAMERAS}
    for batches in zip(*CAMERAS.values(), strict=True):
        together = shared(torch.stack(batches, 1).flatten(0, 1), stream=list(CAMERAS) * 10)
        apart = torch.stack([adapter(x) for adapter, x in zip(alone.values(), batches, strict=True)], 1)
        torch.testing.assert_close(together, apart.flatten(0, 1), atol=1e-3, rtol=0)
    assert list(shared.streams) == list(CAMERAS)
    for name, adapter in alone.items():
        assert vars(shared.streams[name].health) == pytest.approx(vars(adapter.health), abs=1e-3)


def test_streams_are_reset_dropped_and_exported_one_by_one():
    adapter, alone = make(lr=0.01), make(lr=0.01)
    first = adapter(BATCHES[30], stream="a")
    assert torch.equal(adapter(BATCHES[30], stream="b"), alone(BATCHES[30]))
    assert torch.equal(adapter.streams["b"].export().bn1.bias, alone.export().bn1.bias)
    adapter.streams["a"].reset()
    assert torch.equal(adapter(BATCHES[30], stream="a"), first)
    adapter.streams.drop("a")
    assert (list(adapter.streams), "a" in adapter.streams) == (["b"], False)
    assert torch.equal(adapter.copy()(BATCHES[31], stream="b"), adapter(BATCHES[31], stream="b"))
    with pytest.raises(DriftwiseError, match=r"^There is no stream 'a'"):
        adapter.streams.drop("a")
    adapter.reset()
    assert not adapter.streams


@pytest.mark.parametrize("method", ["auto", "artta"])
@pytest.mark.parametrize("source", [source_data(), None], ids=["source", "no source"])
@pytest.mark.filterwarnings("ignore:artta has no source")
def test_a_stream_goes_on_from_its_own_file_or_a_whole_adapters(method, source, tmp_path):
    adapter, later = (make(method, source=source, guard=True) for _ in range(2))
    for batch in CAMERAS["dark"]:
        adapter(batch, stream="yard")
        adapter(batch)
    adapter.streams["yard"].save(tmp_path / "yard", {"frame": 120})
    with pytest.raises(DriftwiseError, match="holds one stream"):
        driftwise.load(tmp_path / "yard", trained_net())
    adapter.save(tmp_path / "all")
    with pytest.raises(DriftwiseError, match="several streams"):
        later.streams.load("all", tmp_path / "all")
    with pytest.raises(DriftwiseError, match="saved with method="):
        make("bn1").streams.load("yard", tmp_path / "yard")
    adapter.streams.drop("yard")
    adapter.save(tmp_path / "whole")
    assert later.streams.load("one", tmp_path / "yard") == {"frame": 120}
    later.streams.load("other", tmp_path / "whole")
    expected = adapter(BATCHES[0])
    assert all(torch.equal(later(BATCHES[0], stream=name), expected) for name in ("one", "other"))


def test_a_stream_from_an_unused_adapter_takes_its_first_batch(tmp_path):
    adapter, alone = (make("roid", source=None, monitor=True) for _ in range(2))
    adapter.save(tmp_path / "unused")
    adapter.streams.load("yard", tmp_path / "unused")
    assert torch.equal(adapter(BATCHES[0], stream="yard"), alone(BATCHES[0]))


def test_a_stream_is_tied_to_the_content_of_its_source_data(tmp_path):
    images, labels = source_data()
    adapter, edited = make(), images.clone()
    edited[77, 0, 0, 0] += 0.01
    adapter(BATCHES[0], stream="yard")
    adapter.streams["yard"].save(tmp_path / "yard")
    for other in ((edited, labels), (images, labels.roll(1)), (images[1:], labels[1:]), images):
        make(source=other).save(tmp_path / "other")
        with pytest.raises(DriftwiseError, match=r"other source data.*source="):
            driftwise.load(tmp_path / "other", trained_net()).streams.load("yard", tmp_path / "yard")
    for same in ((images.double().numpy(), labels.tolist()), DataLoader(TensorDataset(images, labels), 7, True)):
        assert make(source=same, seed=5).streams.load("yard", tmp_path / "yard") == {}


def test_a_sources_digest_never_changes_and_reads_a_bounded_sample():
    class Huge(TensorDataset):
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, row):
            self.reads += 1
            return torch.full((3, 2, 2), row % 256 / 256), row % 5

    adapter, huge = make(source=None), Huge()
    assert Source(huge, adapter.intake, adapter.random).digest() == "a6e75ba3a06a967143a05d8319ab41f7"
    assert huge.reads < 510


@pytest.mark.parametrize(("method", "monitor"), [("tent", True), ("auto", False), ("artta", False)])
def test_a_file_without_a_digest_is_told_by_what_was_measured_on_its_source(method, monitor, tmp_path):
    images, labels = (part[:50] for part in source_data())
    adapter = make(method, source=(images, labels), monitor=monitor)
    adapter(BATCHES[0], stream="yard" if monitor else None)
    (adapter.streams["yard"] if monitor else adapter).save(tmp_path / "old")
    as_released(tmp_path / "old")
    assert make(method, source=(images, labels), monitor=monitor).streams.load("yard", tmp_path / "old") == {}
    with pytest.raises(DriftwiseError, match="other source data"):
        make(method, source=(images / 2, labels), monitor=monitor).streams.load("yard", tmp_path / "old")


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (["a", "b", "c"], "the limit is 2 streams"),
        (["a", "b"], "each of the 3 images"),
        (7, "one name as text"),
        (["a", None, "a"], "cannot be called None"),
        ("", "1 to 200 characters"),
        ("x" * 201, "1 to 200 characters"),
    ],
)
def test_a_refused_batch_changes_no_stream(stream, message):
    adapter = make(lr=0.01)
    adapter.streams.limit = 2
    adapter(BATCHES[0], stream="a")
    before = adapter.copy()
    with pytest.raises(DriftwiseError, match=message):
        adapter(BATCHES[1][:3], stream=stream)
    with pytest.raises(DriftwiseError, match="0–255"):
        adapter(torch.cat([BATCHES[1], 255 * BATCHES[1]]), stream=["a"] * 10 + ["b"] * 10)
    assert list(adapter.streams) == ["a"]
    assert torch.equal(adapter(BATCHES[1], stream="a"), before(BATCHES[1], stream="a"))


def test_a_bad_frame_counts_against_its_own_stream():
    adapter, batch = make("auto", monitor=True), BATCHES[0][:4].clone()
    batch[1] = torch.nan
    with pytest.warns(driftwise.DriftwiseWarning, match=r"Rows \[1\]"):
        logits = adapter(batch, stream=["a", "b", "a", "b"])
    assert logits.isnan().all(1).tolist() == [False, True, False, False]
    assert [stream.health.rejected for stream in adapter.streams.values()] == [0, 1]


def memories(adapter, suffix):
    return {tensor.data_ptr() for name, tensor in adapter.state_dict().items() if name.endswith(suffix)}


@pytest.mark.parametrize(("method", "copies"), [("auto", 1), ("tent", 1), ("rotta", 1), ("cotta", 5), ("artta", 5)])
def test_weights_are_held_once_and_what_is_trained_once_more_for_each_network(method, copies):
    adapter = driftwise.adapt(model := trained_net(), method, source=source_data(), guard=True)
    adapter(BATCHES[0])
    held = memories(adapter, "conv2.weight") | memories(adapter.copy(), "conv2.weight")
    assert len(held) == copies
    assert model.conv2.weight.data_ptr() not in held
    initial = {each.data_ptr() for name, each in adapter.stream_states.initial.items() if name.endswith("conv2.weight")}
    assert initial <= held


def test_a_move_keeps_weights_shared_and_leaves_copies_where_they_are():
    adapter = make(guard=True)
    adapter(BATCHES[0], stream="a")
    moved = adapter.copy()._apply(torch.clone)
    assert len(memories(moved, "conv2.weight")) == 1
    assert memories(moved, "conv2.weight") != memories(adapter, "conv2.weight")
    assert torch.equal(moved(BATCHES[1], stream="a"), adapter(BATCHES[1], stream="a"))


@pytest.mark.parametrize("method", METHODS)
def test_every_stored_name_of_a_built_in_method_is_declared(method):
    adapter = make(method, guard=True, **({"source_batch": 100} if method == "rmt" else {}))
    for name, part in adapter.named_modules():
        if type(part).__module__.startswith("driftwise") and type(part).__name__ != "Buffers":
            holding = {key.partition(".")[0] for key in part.state_dict()}
            assert holding <= {path.partition(".")[0] for path in declarations(type(part))}, name


def test_renaming_an_attribute_is_no_new_format(tmp_path):
    class Renamed(ROID):
        name = "roid"
        stored = Stored("average", at={"average": "diversity.mean"})
        average = property(lambda self: self.diversity.mean)

        def allocate(self, shapes):
            self.diversity = torch.nn.Module()
            self.diversity.mean = torch.nn.Buffer(shapes.zeros(shapes.classes))

    adapter = make("roid")
    adapter(BATCHES[0])
    adapter.save(tmp_path / "state")
    loaded = driftwise.load(tmp_path / "state", trained_net(), method=Renamed)
    assert "average" in loaded.stream_states.layout.tensors(Scope.STREAM)
    assert torch.equal(loaded(BATCHES[1]), adapter(BATCHES[1]))


def test_a_state_goes_through_every_later_migration_in_order(tmp_path, monkeypatch):
    adapter = make("roid")
    adapter(BATCHES[0])
    adapter.save(tmp_path / "state")
    seen = []

    def note_version(header, groups):
        seen.append(header["version"])

    latest = migrations.latest_format()
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, note_version, note_version])
    assert torch.equal(driftwise.load(tmp_path / "state", trained_net())(BATCHES[1]), adapter(BATCHES[1]))
    assert seen == [latest, latest + 1]
