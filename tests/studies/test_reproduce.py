import miniatures
import pytest
import torch
from PIL import Image
from small_runs import read_csv
from study_fixtures import MODELS, own_project, read_table
from tiny import TinyNet
from torchvision.models import resnet18

from driftwise.cli import main
from driftwise.models.architectures import BottleneckResNet50
from driftwise.runs.results import RunResult
from driftwise.studies.catalogue import paper_streams, studies
from driftwise.studies.stages import find_stages

CLASSES = {
    "cifar10c": 10,
    "cifar101": 10,
    "imagenetc": 1000,
    "cladc": 6,
    "shiftc": 6,
    "core50": 50,
    "domainnet126": 126,
}
SMALL = """
preprocessing = { size = 8, mean = 0, std = 1 }
seeds = [0]
settings.rmt = { warmup_steps = 1, source_batch = 4, projector_dim = 4 }
settings.cotta = { views = 2 }
settings.artta = { memory_size = 8 }
"""
FEW_VALUES = {"lr": "0.00025", "memory_size": "8,16", "gamma": "0.1,10", "batch_size": "4,400"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The seven miniatures, and a file that gives each of the papers' streams a tiny model."""
    folder = tmp_path_factory.mktemp("benchmarks")
    for name in CLASSES:
        miniatures.ALL[name](folder)
    (folder / "net.py").write_text(MODELS)
    tables = (
        f'[streams.{name}]\nmodel = "net.py:classes{CLASSES[stream.benchmark]}"\n'
        for name, stream in paper_streams().items()
    )
    (folder / "tiny.toml").write_text(SMALL + "".join(tables))
    return folder


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(own_project(tmp_path))
    return "--model net.py:build --weights net.safetensors --mean 0 --std 1 --seeds 0 --out out"


def on_miniatures(root, name, *flags):
    places = ["--root", str(root), "--streams", str(root / "tiny.toml"), "--out", str(root / "out")]
    return main(["reproduce", name, *places, *flags])


def reproduce(line):
    return main(["reproduce", *line.split()])


@pytest.mark.parametrize("name", [name for name, study in studies().items() if study.streams])
def test_a_study_runs_on_its_miniature(root, name):
    study = studies()[name]
    flags = ["--values", FEW_VALUES[study.axis]] if study.axis else []
    flags += ["--methods", "cotta"] if "future" in name and not study.axis else []
    flags += ["--epochs", "2"] if study.view == "long_term" else []
    assert on_miniatures(root, name, *flags) == 0

    per_stream = len(study.streams) > 1 and study.view in ("short_term", "long_term")
    stems = [f"{name}-{number + 1}" for number in range(len(study.streams))] if per_stream else [name]
    for stem in stems:
        if "table" not in name and study.view != "short_term":
            with Image.open(root / "out" / f"{stem}.png") as figure:
                assert len(figure.getcolors(2**24)) > 50
            assert (root / "out" / f"{stem}.pdf").read_bytes().startswith(b"%PDF")
        if study.view != "samples":
            rows = read_table(root / "out" / f"{stem}.csv")
            assert rows
            assert all((root / "out" / f"{stem}.{ending}").stat().st_size for ending in ("md", "tex"))
    for label, published in study.published().items():
        if study.axis is None or "lr=0.00025" in label:
            for column, value in published.items():
                assert float(rows[label][f"{column} published"]) == value.mean
                assert rows[label][column] != ""
            assert "is a part of" in rows[label]["Warning"]


def test_what_departs_from_the_paper_is_named_beside_its_figures(root, capsys):
    assert on_miniatures(root, "kerssies-table6", "--batch-size", "6", "--methods", "bn", "--set", "bn1.x=1") == 1
    assert on_miniatures(root, "kerssies-table6", "--batch-size", "6", "--methods", "bn", "--name", "six") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "batch_size 6 (the paper: 400)" in printed
    assert "(63.4)" in printed
    assert list(read_table(root / "out/six.csv")) == ["Source", "BN"]


def test_a_benchmark_given_as_data_is_compared_with_its_own_column_alone(root, own, tmp_path):
    flags = f"--model {root}/net.py:classes10 --mean 0 --std 1 --data {root}/CIFAR-10.1 --methods bn1 --out out"
    assert reproduce(f"artta-table1 {flags}") == 0
    row = read_table(tmp_path / "out/artta-table1.csv")["BN-1"]
    assert list(row) == ["Method", "CIFAR-10.1", "CIFAR-10.1 deviation", "CIFAR-10.1 published", "Warning"]
    assert row["CIFAR-10.1 published"] == "81.3"


def test_streams_without_data_are_left_out_with_what_they_need(root, own, tmp_path, capsys):
    miniatures.cifar101(tmp_path / "few")
    assert reproduce("artta-table1 --root few") == 1
    error = capsys.readouterr().err
    assert "CLAD-C is not in few" in error
    assert "CIFAR-10.1 needs the weights" in error
    assert reproduce(f"artta-table1 --root few --model {root}/net.py:classes10 --methods bn1 --dry-run") == 0
    printed = capsys.readouterr()
    assert "A stream is left out. CLAD-C" in printed.err
    assert printed.out.endswith("6 distinct runs.\n")


def test_own_data_takes_the_papers_settings_and_keeps_apart_from_its_figures(own, tmp_path, capsys):
    flags = "--data stream --source source.npz --like cladc --methods D --add mine.py:Killed --limit 10"
    assert reproduce(f"artta-table4 {own} {flags} --set artta.lr=0.01") == 0
    rows = read_table(tmp_path / "out/artta-table4.csv")
    assert list(rows) == ["Source", "D: A + dynamic BN", "Killed"]
    assert list(rows["Source"]) == ["Method", "stream"]
    run = RunResult(tmp_path / "out" / read_csv(tmp_path / "out/artta-table4-runs.csv")[1]["folder"]).run
    assert (run.settings, run.order) == ({"lr": 0.01, "gamma": 0.1, "replay": "none"}, "given")
    assert read_table(tmp_path / "out/artta-table4-published.csv")["AR-TTA"]["CLAD-C"] == "83.7"
    assert "Ours are from other data" in capsys.readouterr().out


def test_kerssies_figures_follow_from_the_short_term_table(own, tmp_path):
    flags = f"{own} --data stream --source-domains clean --batch-size 20 --methods bn1"
    for study in ("kerssies-table6", "kerssies-figure2 --values 20", "kerssies-figure3 --epochs 2"):
        assert reproduce(f"{study} {flags}") == 0
    table = read_table(tmp_path / "out/kerssies-table6.csv")
    source, bn = ([float(cell) for cell in list(row.values())[1:]] for row in table.values())
    assert list(table["BN"])[1:] == ["Source before", "dark", "noisy", "Source after", "Mean", "Forget rate"]
    assert bn[4:] == [pytest.approx(sum(bn[:4]) / 4), 0]
    gain = float(read_table(tmp_path / "out/kerssies-figure2.csv")["BN, stream"]["20"])
    assert gain == pytest.approx((sum(bn[:3]) - sum(source[:3])) / 3, abs=1e-3)
    assert gain != 0
    assert float(read_table(tmp_path / "out/kerssies-figure3.csv")["BN"]["1"]) == pytest.approx(sum(bn[1:3]) / 2)


def test_the_image_grid_shows_each_class_s_last_image(own, tmp_path):
    assert (
        reproduce(f"kerssies-figure1 {own} --data stream --source source.npz --methods bn1 --classes a,$b$,c,d,e") == 0
    )
    result = RunResult(tmp_path / "out" / read_csv(tmp_path / "out/kerssies-figure1-runs.csv")[1]["folder"])
    last = [row for row in result.predictions().to_pylist() if row["label"] == 1 and not row["probe"]][-1]
    shown = read_table(tmp_path / "out/kerssies-figure1.csv")["BN"]["$b$"]
    assert float(shown) == pytest.approx(100 * last["probabilities"][1], abs=1e-3)


def test_the_gauntlet_makes_its_streams_from_any_data(own, tmp_path, capsys):
    flags = f"gauntlet {own} --data stream/clean.npz --shifted stream --source source.npz"
    assert reproduce(f"{flags} --dry-run") == 0
    assert capsys.readouterr().out.endswith(f"{7 * 18} distinct runs.\n")
    assert reproduce(f"{flags} --methods bn1 --on clean_shuffled,clean_bursty,clean_skewed,shifted_shuffled") == 0
    source, bn = read_table(tmp_path / "out/gauntlet.csv").values()
    assert source["clean_shuffled"] == source["clean_bursty"]
    assert float(bn["clean_bursty"]) < float(source["clean_bursty"]) - 10
    assert f"{float(bn['clean_bursty']):.1f} ↓" in (tmp_path / "out/gauntlet.md").read_text(encoding="utf-8")


def test_the_gauntlet_corrupts_clean_data(root, own, tmp_path):
    pytest.importorskip("imagecorruptions")
    flags = f"--model {root}/net.py:classes10 --data {root}/CIFAR-10.1 --corruptions contrast,brightness --out out"
    assert reproduce(f"gauntlet {flags} --methods bn1 --on corrupted_shuffled,corrupted_bursty") == 0
    assert [row["images"] for row in read_csv(tmp_path / "out/gauntlet-runs.csv")] == ["24"] * 4


def test_counts_need_no_model(own, tmp_path):
    assert reproduce("artta-tableA5 --data stream --source-domains clean --out out") == 0
    counts = {name: row["Images"] for name, row in read_table(tmp_path / "out/artta-tableA5.csv").items()}
    assert counts == {"clean (source)": "40", "dark": "40", "noisy": "40", "Sum": "120"}


def test_the_list_names_every_study_and_its_data(capsys):
    assert reproduce("") == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in (*studies(), "SSLAD-2D/", "models/best_real_{seed}.pth.tar"))
    assert reproduce("artta-table4 --published") == 0
    assert "83.80 ± 0.82" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("artta-tabel1", "Did you mean 'artta-table1'"),
        ("artta-table1 --data stream", "has no model"),
        ("artta-table1 --data nowhere", "no file or folder"),
        ("artta-table1 --values 1", "varies no setting"),
        ("artta-table1 --methods tnet", "no method 'tnet'"),
        ("artta-table1 --on clad", "no stream 'clad'"),
        ("artta-table1 --data stream --like clad", "cannot be like 'clad'"),
        ("artta-table1 --name ../x", "--name cannot be"),
        ("artta-figure3 --published", "print no figures"),
        ("kerssies-table3 --data stream --model x --protocol reset", "protocol cannot be reset"),
        ("kerssies-table3 --data stream --model x --workers 2", "belong to Ray"),
        ("gauntlet", "runs on your own images"),
    ],
)
def test_bad_input_is_named(own, tmp_path, capsys, line, message):
    assert reproduce(line) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "reproduced").exists()


def test_stages_are_found_in_flat_nested_and_wrapped_networks():
    with torch.device("meta"):
        assert find_stages(TinyNet()) == ("conv1,bn1", "conv2,bn2", "conv3,bn3")
        assert find_stages(resnet18()) == ("layer1", "layer2", "layer3", "layer4")
        assert find_stages(BottleneckResNet50())[0] == "encoder.0.layer1"
