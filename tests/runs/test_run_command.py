import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from small_runs import DOMAINS, MODEL, WEIGHTS, command, read_csv, small_run, write_data
from tiny import source_data, stream_data, trained_net

from driftwise.cli import main
from driftwise.runs.compare import plan
from driftwise.runs.results import read_results
from driftwise.runs.setup import Loader

OWN_METHOD = """
from dataclasses import dataclass
from driftwise.core import Adapter, Network, Settings

class Shifted(Adapter):
    @dataclass(frozen=True, kw_only=True)
    class Settings(Settings):
        by: int = 0

    def build(self, model):
        self.network = Network(model)
        return self.network

    def step(self, x):
        return self.network(x).roll(self.settings.by, 1)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def finished(files):
    flags = ["--methods", "tent,artta", "--source", files / "source.npz", "--set", "artta.gamma=0.1", "--seeds", "3,4"]
    words = command(files, files / "out", *flags)
    assert main(words) == 0
    return files / "out", words


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def test_the_summary_has_the_frozen_model_and_the_domains_in_stream_order(finished):
    rows = read_csv(finished[0] / "summary.csv")
    expected = [(method, seed, domain) for method in ("source", "tent", "artta") for seed in "34" for domain in DOMAINS]
    assert [(row["method"], row["seed"], row["domain"]) for row in rows] == expected
    images, labels = (part.flatten(0, 1) for part in stream_data())
    right = trained_net()(images).argmax(1) == labels
    for row, own in zip(rows, DOMAINS.values(), strict=False):
        assert int(row["images"]) == len(right[own])
        assert float(row["accuracy"]) == pytest.approx(100 * right[own].float().mean().item(), abs=1e-3)


def test_the_folder_holds_every_prediction_and_the_protocol(finished):
    assert sum(pq.read_table(path).num_rows for path in finished[0].rglob("*.parquet")) == 6 * 145
    protocol = json.loads((finished[0] / "protocol.json").read_text())
    artta = protocol["runs"]["artta-seed4"]
    assert (protocol["format"], protocol["seeds"]) == (1, [3, 4])
    assert artta["settings"]["gamma"] == 0.1
    assert torch.__version__.startswith(artta["versions"]["torch"])
    assert len(artta["inputs"]["weights_hash"]) >= 64
    assert [(segment["name"], segment["images"]) for segment in artta["stream"]] == [
        ("clean", 45),
        ("noisy", 60),
        ("dark", 40),
    ]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ([], 0, "holds these runs already"),
        (["--batch-size", "5"], 1, "batch_size was 10 and is now 5"),
        (["--set", "tent.lr=0.5"], 1, "settings.lr was"),
        (["--methods", "bn1"], 1, "--add"),
        (["--methods", "bn1", "--add", "--order", "shuffled"], 1, "order was"),
        (["--methods", "nothing", "--overwrite"], 1, "no method 'nothing'"),
    ],
)
def test_a_result_is_never_overwritten_unasked(finished, capsys, flags, code, message):
    out, words = finished
    before = contents(out)
    assert main([*words, *flags]) == code
    assert message in "".join(capsys.readouterr())
    assert contents(out) == before


def test_adding_keeps_runs_and_overwriting_keeps_foreign_files(files, tmp_path, capsys):
    def methods(*flags):
        assert main(command(files, tmp_path, "--no-monitor", "--limit", "10", *flags)) == 0
        return [row["method"] for row in read_csv(tmp_path / "overall.csv")]

    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "summary.csv").write_text("mine too")
    assert main(command(files, tmp_path)) == 1
    assert "already has a summary.csv" in capsys.readouterr().err
    assert methods("--overwrite") == ["source", "auto"]
    assert methods("--methods", "BN1", "--add") == ["source", "auto", "bn1"]
    foreign = [tmp_path / "runs" / name for name in ("bn1-seed0/notes.txt", "training-seed1/run.json")]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("{}")
    assert methods("--methods", "lame", "--overwrite") == ["source", "lame"]
    assert all(file.exists() for file in foreign)
    assert not (tmp_path / "runs" / "auto-seed0").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_path_spelled_another_way_is_the_same_data(files, finished, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(files)
    (tmp_path / "link").symlink_to(files)
    spellings = {"stream": "./stream/", "source.npz": f"{tmp_path}/link/source.npz"}
    spellings = {str(files / name): spelled for name, spelled in spellings.items()}
    spellings |= {MODEL: os.path.relpath(MODEL), WEIGHTS: os.path.relpath(WEIGHTS)}
    assert main([spellings.get(word, word) for word in finished[1]]) == 0
    assert "holds these runs already" in capsys.readouterr().out


def test_named_columns_also_apply_to_source_data_that_has_them(files, tmp_path):
    Image.new("RGB", (12, 12)).save(tmp_path / "a.png")
    (tmp_path / "list.csv").write_text("photo,kind\na.png,3\n")
    for source, count in ((tmp_path / "list.csv", 1), (files / "source.npz", len(source_data()[1]))):
        data = {"path": str(tmp_path / "list.csv"), "domains": (), "source": str(source)}
        setup = Loader().setup(small_run(files, data=data | {"options": {"columns": "path=photo,label=kind"}}))
        assert (setup.data.domains[0].labels.tolist(), len(setup.data.source)) == ([3], count)


def test_a_method_of_ones_own_takes_settings(files, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    flags = ["--methods", f"{tmp_path}/mine.py:Shifted", "--set", "Shifted.by=2"]
    assert main(command(files, tmp_path / "out", *flags)) == 0
    frozen, own = read_results(tmp_path / "out")
    assert own.run.name == "shifted"
    assert np.array_equal((frozen.predictions()["prediction"].to_numpy() + 2) % 5, own.predictions()["prediction"])


def test_settings_go_to_the_methods_that_have_them(files):
    given = ["tent.lr=0.5", "lr=0.1,artta.layers=bn1,bn2", "ARTTA.beta-init = 0.2"]
    assert [run.settings for run in plan(small_run(files), ["bn1", "tent", "artta"], given)] == [
        {},
        {"lr": "0.5"},
        {"lr": "0.1", "layers": "bn1,bn2", "beta_init": "0.2"},
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods", "tnet"], "Did you mean 'tent'"),
        (["--methods", ","], "0 runs"),
        (["--methods", "tent", "--set", "tent.rate=1"], "no setting 'rate'"),
        (["--methods", "tent", "--set", "tent.lr=fast"], "tent.lr cannot be 'fast'"),
        (["--methods", "tent", "--set", "artta.gamma=1"], "'artta' is not among the methods"),
        (["--methods", "tent", "--set", "tent.lr"], "needs a name and a value"),
        (["--methods", "tent", "--set", "tent.layers=nowhere"], "nowhere"),
        (["--methods", "bn1,eata"], "--source"),
        (["--source", "missing"], "no file or folder 'missing'"),
        (["--order", "sorted"], "no order 'sorted'"),
        (["--corruptions", "rain"], "no corruption 'rain'"),
        (["--seeds", "one"], "--seeds cannot be 'one'"),
        (["--seeds=-1"], "seed cannot be -1"),
        (["--batch-size", "0"], "batch size cannot be 0"),
        (["--limit", "0"], "limit cannot be 0"),
        (["--device", "abacus"], "device 'abacus'"),
        (["--protocol", "short_term"], "--probe"),
        (["--probe", "held-out"], "short_term"),
        (["--epochs", "3"], "long_term"),
        (["--night", "dusk"], "no domain 'dusk'"),
        (["--classes", "a,b"], "5 classes"),
        (["--channels", "1"], "--channels"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(files, tmp_path, capsys, flags, message):
    assert main(command(files, tmp_path / "out", *flags)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("last_row", "message"), [("broken.png,1", "broken.png"), ("0.png,7", "out of range")])
def test_a_bad_last_image_is_found_before_the_run(files, tmp_path, capsys, last_row, message):
    for number in range(30):
        Image.new("RGB", (12, 12), (number, 0, 0)).save(tmp_path / f"{number}.png")
    (tmp_path / "broken.png").write_bytes(b"no image")
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *(f"{n}.png,0" for n in range(1, 30)), last_row]))
    assert main(command(files, tmp_path / "out", data=tmp_path / "list.csv")) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_output_must_be_a_folder(files, tmp_path, capsys):
    (tmp_path / "out").write_text("a file")
    assert main(command(files, tmp_path / "out", "--methods", "bn1")) == 1
    assert "Cannot write to the folder" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    script = """
import sys
from driftwise.cli import main
assert main(["--help"]) == main(["run", "--help"]) == main(["report", "--help"]) == 0
assert main(["run", "--no-such-flag"]) == 2
sys.exit(", ".join({"torch", "numpy", "pyarrow", "matplotlib"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
