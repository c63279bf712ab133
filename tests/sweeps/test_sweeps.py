import pytest
from small_runs import read_csv
from study_fixtures import HEAD, own_project, read_table, write_sweep

from driftwise.cli import main
from driftwise.errors import DriftwiseError
from driftwise.sweeps import read_sweep, run_sweep
from driftwise.sweeps.runner import run_jobs
from driftwise.sweeps.sweeping import first_jobs
from driftwise.sweeps.tuning import leaks


@pytest.fixture
def project(tmp_path):
    return own_project(tmp_path)


def sweep(project, text, *flags):
    return main(["sweep", str(write_sweep(project, text)), "--out", str(project / "out"), *flags])


def test_lists_multiply_and_the_frozen_model_is_added(project):
    text = """
    seeds = [1, 2]
    batch_size = [5, 10]
    [methods.tent]
    lr = [1e-4, 1e-3]
    [methods.gentle]
    method = "artta"
    gamma = 0.1
    layers = [["conv1"], ["conv1", "fc"]]
    """
    jobs = read_sweep(write_sweep(project, text)).jobs()
    assert len(jobs) == len({job.folder for job in jobs}) == 2 * 2 * 5
    assert [job.variant.label for job in jobs[:5]] == [
        "source", "tent lr=0.0001", "tent lr=0.001", "gentle layers=conv1", "gentle layers=conv1,fc",
    ]  # fmt: skip
    assert [job.run.seed for job in jobs] == [1] * 10 + [2] * 10
    assert (jobs[4].stream, jobs[4].run.batch_size) == ("stream batch_size=5", 5)
    assert jobs[4].run.settings == {"gamma": 0.1, "layers": ("conv1", "fc")}


def test_settings_go_from_preset_to_stream_to_method_and_equal_runs_share_a_folder(project):
    text = """
    preset = "imagenetc"
    settings.artta = { gamma = 3, beta_rate = 0.5 }
    [methods]
    first = { method = "artta", gamma = 10 }
    second = { method = "ARTTA", gamma = "10.0", lr = 2.5e-4 }
    bn1 = { guard = true }
    """
    _, first, second, bn1 = read_sweep(write_sweep(project, text)).jobs()
    assert first.run.settings == {"lr": 2.5e-4, "beta_rate": 0.5}
    assert first.folder == second.folder
    assert (bn1.run.settings, bn1.run.guard) == ({}, True)


def test_paths_are_relative_to_the_file_and_weights_may_follow_the_seed(project):
    head = 'model = "net.py:build"\nweights = "w{seed}.pt"\ndata = "stream"\norder = "o.npz:a, laps:2"\nseeds = 7\n'
    run = read_sweep(write_sweep(project, 'methods = "mine.py:Broken"', head)).jobs()[1].run
    assert (run.model.name, run.model.weights) == (f"{project}/net.py:build", f"{project}/w7.pt")
    assert (run.order, run.method) == (f"{project}/o.npz:a,laps:2", f"{project}/mine.py:Broken")


@pytest.mark.parametrize("classes", ["names.csv", "lists/coco.names", "names.tsv:title"])
def test_class_files_and_subsets_are_relative_to_the_file_too(project, classes):
    text = f'methods = "bn1"\nclasses = "{classes}"\noptions.subset = "ids.txt"'
    run = read_sweep(write_sweep(project, text, 'model = "net.py:build"\ndata = "stream"\n')).jobs()[0].run
    assert (run.model.classes, run.data.options) == (f"{project}/{classes}", {"subset": f"{project}/ids.txt"})


def test_lists_make_a_grid_inside_a_streams_tables_too(project):
    text = """
    methods = "tent"
    classes = "cat,dog"
    preprocessing = { size = [[8], [8, 12]], mean = [0.1, 0.2, 0.3], crop_fraction = [0.9, 1] }
    options.severity = [3, 5]
    settings.tent = { lr = [0.1, 0.2], layers = ["conv1", "fc"] }
    """
    jobs = read_sweep(write_sweep(project, text, 'model = "net.py:build"\ndata = "stream"\n')).jobs()
    assert (len(jobs), len({job.folder for job in jobs})) == (32, 16 + 8)
    run = jobs[-1].run
    assert jobs[-1].stream.endswith("size=8,12 preprocessing.crop_fraction=1 options.severity=5 settings.tent.lr=0.2")
    assert run.model.preprocessing == {"size": [8, 12], "mean": [0.1, 0.2, 0.3], "crop_fraction": 1}
    assert (run.data.options, run.settings) == ({"severity": 5}, {"lr": 0.2, "layers": ("conv1", "fc")})
    assert run.model.classes == "cat,dog"


def test_a_file_typed_loosely_and_saved_on_windows_reads_the_same(project):
    plain = read_sweep(write_sweep(project, 'methods = ["tent", "bn1"]\nseeds = [1, 2]\nlimit = 5\n'))
    path = write_sweep(project, 'methods = "tent, bn1"\nseeds = "1,2"\nlimit = "5"\n')
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_sweep(path) == plain


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no method"),
        ("methods = tent", r"not valid TOML.*line 7"),
        ('version = 2\nmethods = ["tent"]', "version 2"),
        ('seed = 1\nmethods = ["tent"]', "no key 'seed'. Did you mean 'seeds'"),
        ('seeds = []\nmethods = ["tent"]', "seeds cannot be"),
        ('batch_size = true\nmethods = ["tent"]', "batch_size cannot be .True"),
        ('methods = ["tnet"]', "no method 'tnet'"),
        ("[methods.tent]\nlrr = 1", "no setting 'lrr'"),
        ("[methods.tent]\nseeds = [1]", "no setting 'seeds'"),
        ("[methods.tent]\nlr = []", "empty list for lr"),
        ('[methods.tent]\nlayers = ["bn1", "bn2"]', "one choice or a grid"),
        ("[[methods]]\nname = 'tent'", "needs a table with its name"),
        ('methods = ["tent"]\n[[streams]]\ndata = "x"', "needs a table with its name"),
        ('preset = "cifar"\nmethods = ["tent"]', "preset 'cifar'"),
        ('settings.tnet.lr = 1\nmethods = ["tent"]', "settings for tnet"),
        ('methods = ["tent"]\n[tuning]\nstreams = ["stream"]', "leave one or more to report on"),
        (f"seeds = {list(range(5001))}\nmethods = ['tent']", "10,002 runs or more, and the limit is 10,000"),
        ("[methods.artta]\n" + "".join(f"{key} = {list(range(999))}\n" for key in "abcdefgh"), "the limit is 10,000"),
        ("#" * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_sweep_is_refused_before_anything_runs(project, text, message):
    with pytest.raises(DriftwiseError, match=message):
        run_sweep(read_sweep(write_sweep(project, text)), project / "out")
    assert not (project / "out").exists()


def test_a_failed_run_loses_no_other_and_only_it_runs_again(project, capsys):
    text = 'methods = ["mine.py:Broken", "bn1"]'
    assert sweep(project, text) == 1
    runs = read_csv(project / "out/runs.csv")
    assert ["out of order" in row["error"] for row in runs] == [False, True, False]
    table = read_table(project / "out/results.csv")
    assert list(table) == ["source", "bn1"]
    assert table["bn1"]["stream"] == runs[2]["accuracy"]
    assert "failed and are left out: Broken (seed 0)" in table["bn1"]["Warning"]
    written = {path: path.stat().st_mtime_ns for path in (project / "out").rglob("predictions.parquet")}
    capsys.readouterr()

    (project / "mended").touch()
    assert sweep(project, text) == 0
    assert capsys.readouterr().err.count("(kept)") == len(written) == 2
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert list(read_table(project / "out/results.csv")) == ["source", "Broken", "bn1"]


def test_a_run_that_was_begun_goes_last(project):
    jobs = read_sweep(write_sweep(project, 'methods = ["bn1", "tent"]')).jobs()
    (project / jobs[1].folder).mkdir(parents=True)
    heard = []
    run_jobs(jobs, project, listener=lambda outcome, *_: heard.append(outcome.job.run.method))
    assert heard == ["source", "tent", "bn1"]


def test_a_finished_run_on_other_images_is_not_passed_off_as_this_one(project):
    grid = read_sweep(write_sweep(project, 'methods = ["source"]'))
    assert not run_sweep(grid, project / "out").failures
    (project / "stream/dark.npz").unlink()
    assert "holds another run" in run_sweep(grid, project / "out").failures[0].error


def test_a_folder_of_other_files_is_left_alone(project, capsys):
    (project / "out").mkdir()
    (project / "out/results.csv").write_text("mine")
    assert sweep(project, 'methods = ["bn1"]') == 1
    assert "holds other files" in capsys.readouterr().err
    assert (project / "out/results.csv").read_text() == "mine"


def test_a_stream_s_folder_gives_a_report(project):
    assert sweep(project, "guard = true\nlimit = 10\n[methods.tent]\nlr = [0.1, 0.2]") == 0
    (folder,) = (project / "out/runs").iterdir()
    assert main(["report", str(folder)]) == 0
    methods = {row["method"] for row in read_csv(folder / "summary.csv")}
    assert methods == {"source", "tent lr=0.1 guard=true", "tent lr=0.2 guard=true"}


def test_a_dry_run_lists_the_runs_and_writes_nothing(project, capsys):
    assert sweep(project, "[methods.tent]\nlr = [0.1, 0.2]", "--dry-run") == 0
    assert capsys.readouterr().out.endswith("3 distinct runs.\n")
    assert not (project / "out").exists()


def test_unlike_protocols_share_a_table_only_with_a_warning(project, capsys):
    assert sweep(project, 'protocol = ["continual", "reset"]\nlimit = 10\nmethods = ["source"]') == 0
    warning = "Unlike protocols stand side by side: protocol is continual or reset."
    assert warning in capsys.readouterr().out
    assert all(warning in (project / f"out/results.{ending}").read_text() for ending in ("csv", "md", "tex"))


TUNED = """
[streams]
tune = { domains = ["noisy"] }
test = { domains = ["dark"] }
[methods]
bn1 = {}
tent = { lr = [1e38, 1e-4] }  # the first overflows in one step, on any processor
alpha_bn = { alpha = [0.0, 0.3, 0.6, 0.9] }
[tuning]
streams = ["tune"]
"""


def test_tuning_gives_each_method_the_same_tries_and_reports_its_best_elsewhere(project):
    assert sweep(project, TUNED) == 0
    runs = read_csv(project / "out/runs.csv")
    tries = [row for row in runs if row["stream"] == "tune"]
    assert [row["label"].split()[0] for row in tries] == ["tent", "tent", "alpha_bn", "alpha_bn"]
    best = max(tries[2:], key=lambda row: float(row["accuracy"]))["label"]
    assert float(tries[1]["accuracy"]) > float(tries[0]["accuracy"])
    assert [row["label"] for row in runs if row["stream"] == "test"] == ["source", "bn1", "tent lr=0.0001", best]
    assert list(read_table(project / "out/results.csv")["bn1"]) == ["Method", "test"]
    assert len(read_table(project / "out/tuning.csv")) == 4


def test_a_budget_that_one_method_cannot_spend_is_refused(project):
    with pytest.raises(DriftwiseError, match="the grid of 'tent' has 2 points"):
        first_jobs(read_sweep(write_sweep(project, TUNED + "budget = 3")))


def test_tuning_on_reported_images_is_warned_of(project):
    grid = read_sweep(write_sweep(project, TUNED.replace('["dark"]', '["dark", "Noisy"]'), HEAD))
    assert "has images of 'test'" in leaks(grid, grid.tuning)[0]
