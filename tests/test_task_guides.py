"""The commands of the guides to the tasks run, on small untrained models."""

import copy
from pathlib import Path

import pytest
import scenes
from dense_models import NAMES, build, save_clip
from test_docs import ROOT, commands

from driftwise.cli import main


def prepare_scenes(kind, model, data):
    (module := copy.deepcopy(build(kind))).config.id2label = dict(enumerate(scenes.NAMES))
    module.save_pretrained(model)
    scenes.write_scenes(Path(data), count=2)


def prepare_classes():
    save_clip("clip")
    for number, name in enumerate(NAMES):
        Path("photos", name).mkdir(parents=True)
        scenes.scene(number)[0].save(f"photos/{name}/0.png")


GUIDES = {
    "segmentation": lambda: prepare_scenes("segformer", "segmenter", "drives"),
    "detection": lambda: prepare_scenes("detr", "detector", "street"),
    "zero-shot": prepare_classes,
}


@pytest.mark.parametrize("guide", GUIDES)
def test_the_commands_run(guide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GUIDES[guide]()
    Path("camera").mkdir()
    for number in range(2):
        scenes.scene(number)[0].save(f"camera/{number}.png")
    for words in commands(ROOT / "docs" / f"{guide}.md"):
        assert main(words) == 0, words
        assert Path(words[words.index("--out") + 1]).exists()
