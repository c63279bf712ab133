import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import driftwise

ROOT = Path(driftwise.__file__).parent
FILES = set(ROOT.rglob("*.py"))
LAYERS = "errors moved,tasks,core,methods,api checks,data models,evaluation,runs,sweeps deploy,reports,studies,cli"
LEVELS = {name: level for level, layer in enumerate(LAYERS.split(",")) for name in layer.split()}


def test_imports_point_down():
    for path in set(ROOT.rglob("*.py")) - set(ROOT.glob("__*__.py")):
        own = LEVELS[path.relative_to(ROOT).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("driftwise."):
                assert LEVELS[node.module.split(".")[1]] <= own, f"{path.name} imports {node.module}"


def imported_files(path):
    """Also those that are imported within a function, or only for the type checker."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (file_of(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (file_of(f"{node.module}.{alias.name}") or file_of(node.module) for alias in node.names)


def file_of(module):
    place = ROOT.parent.joinpath(*module.split("."))
    found = (path for path in (place.with_suffix(".py"), place / "__init__.py") if path in FILES)
    return next(found, None)


def test_no_files_import_each_other_in_a_circle():
    imports = {path: set(imported_files(path)) - {None} for path in FILES}
    assert set(TopologicalSorter(imports).static_order()) == FILES


def test_no_two_modules_share_a_vague_name():
    names = Counter(path.stem for path in ROOT.rglob("*.py"))
    assert all(names[name] <= 1 for name in ("loading", "images", "text", "memory", "layers", "streams", "utils"))
