"""The published figures agree with each other, and the studies ask for the papers' settings."""

from statistics import fmean

import pytest

from driftwise.methods import METHODS
from driftwise.studies.catalogue import find_study, paper_streams, studies
from driftwise.sweeps.stream_spec import StreamSpec
from driftwise.sweeps.sweep import Sweep, variants

PUBLISHED = [name for name, study in studies().items() if study.published()]


def means(name):
    published = find_study(name).published()
    return {label: {column: value.mean for column, value in row.items()} for label, row in published.items()}


def runs_of(name):
    study = find_study(name)
    streams = {key: StreamSpec(data="x", **paper_streams()[key].keys | study.changes) for key in study.streams}
    return {(job.stream, job.variant.label): job.run for job in Sweep(streams, variants(study.methods)).jobs()}


def test_every_table_has_its_published_figures_and_every_row_a_run():
    assert [name for name in studies() if "table" in name] == PUBLISHED
    assert len(PUBLISHED) == 17
    for name in PUBLISHED:
        if methods := studies()[name].methods:
            assert set(means(name)) - {"Source"} == {variant.label for variant in variants(methods)}, name


def test_table_1_averages_and_repeats_the_detailed_tables():
    for label, row in means("AR-TTA Table 1").items():
        assert row.pop("Average") == pytest.approx(fmean(row.values()), abs=0.06)
        assert row["CIFAR-10-C"] == means("artta-tableA.6")[label]["Mean"]
        assert row["CLAD-C"] == means("artta-table2")[label]["Mean"]
        assert (row["SHIFT-C"] == means("artta-table3")[label]["Mean"]) == (label != "RMT w/o replay")


def test_shift_means_pool_the_images_that_table_a5_counts():
    counts = {name: row["Images"] for name, row in means("artta-tableA5").items()}
    assert counts.pop("Sum") == sum(counts.values())
    del counts["daytime_clear (source)"]
    for row in means("artta-table3").values():
        assert row["Mean"] == pytest.approx(fmean([row[name] for name in counts], list(counts.values())), abs=0.1)


@pytest.mark.parametrize("number", range(3, 8))
def test_kerssies_means_and_forget_rates(number):
    for label, row in means(f"kerssies-table{number}").items():
        assert row.pop("Forget rate") == pytest.approx(row["Source before"] - row["Source after"], abs=0.11)
        misprint = 0.1 if (number, label) == (4, "CoTTA") else 0
        assert row.pop("Mean") - misprint == pytest.approx(fmean(row.values()), abs=0.07)


def test_each_benchmark_gets_its_own_published_settings():
    runs = runs_of("artta-table1")
    assert runs["cladc", "AR-TTA"].settings == {"gamma": 0.1}
    assert runs["shiftc", "EATA"].settings == {"lr": 3.125e-5, "epsilon": 0.6}
    assert runs["imagenetc", "TENT"].data.options == {"subset": True}
    assert runs["cladc", "TENT"].model.weights == "models/clad-1236.safetensors"
    assert runs_of("artta-tableA1")["cladc", "Last two stages"].settings["layers"] == ("layer3", "layer4")
    cotta = runs_of("kerssies-figure3")["domainnet-real", "CoTTA"]
    assert cotta.settings == {"lr": 1e-3, "teacher_momentum": 0.99, "restore_prob": 0.1, "augment": False}
    assert (cotta.protocol, cotta.epochs, cotta.batch_size) == ("long_term", 20, 600)


def test_the_gauntlet_has_every_method():
    assert {"source", "norm", "dua", *find_study("gauntlet").methods} == set(METHODS)
