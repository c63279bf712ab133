import ast
from collections import Counter
from pathlib import Path

import driftwise

ROOT = Path(driftwise.__file__).parent
LAYERS = "errors moved,tasks,core,methods,api checks,data models,evaluation,runs,sweeps deploy,reports,studies,cli"
LEVELS = {name: level for level, layer in enumerate(LAYERS.split(",")) for name in layer.split()}


def test_imports_point_down():
    for path in set(ROOT.rglob("*.py")) - set(ROOT.glob("__*__.py")):
        own = LEVELS[path.relative_to(ROOT).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("driftwise."):
                assert LEVELS[node.module.split(".")[1]] <= own, f"{path.name} imports {node.module}"


def test_no_two_modules_share_a_vague_name():
    names = Counter(path.stem for path in ROOT.rglob("*.py"))
    assert all(names[name] <= 1 for name in ("loading", "images", "text", "memory", "layers", "streams", "utils"))
