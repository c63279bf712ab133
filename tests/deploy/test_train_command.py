from pictures import MODEL, write_classes

from driftwise import models
from driftwise.cli import main


def test_a_file_that_appears_during_training_is_kept_and_so_is_the_model(tmp_path, monkeypatch, capsys):
    out, train = tmp_path / "model.safetensors", models.train

    def beside_another_call(*arguments, **options):
        out.write_text("another call's")
        return train(*arguments, **options)

    monkeypatch.setattr(models, "train", beside_another_call)
    data = write_classes(tmp_path / "data", 30)
    assert main(["train", *MODEL, "--data", str(data), "--out", str(out), "--epochs", "1"]) == 0
    assert out.read_text() == "another call's"
    (written,) = tmp_path.glob("model-*.safetensors")
    assert str(written) in capsys.readouterr().out
