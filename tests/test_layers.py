import ast
from pathlib import Path

import driftwise

LEVELS = {
    "core": 0,
    "methods": 1,
    "api": 2,
    "checks": 2,
    "data": 3,
    "models": 3,
    "evaluation": 4,
    "studies": 5,
    "reports": 6,
    "cli": 7,
}


def test_imports_point_down():
    root = Path(driftwise.__file__).parent
    for path in root.rglob("*.py"):
        own = LEVELS.get(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if own is not None and isinstance(node, ast.ImportFrom) and node.module.startswith("driftwise."):
                assert LEVELS.get(node.module.split(".")[1], 0) <= own, f"{path.name} imports {node.module}"
