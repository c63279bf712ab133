"""Where the modules of earlier releases have gone, so that programs which import them by their old paths still run."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_PATHS = {
    "core.augmentation": "core.learning.augmentation",
    "core.cloning": "core.model.cloning",
    "core.cuda_graph": "core.execution.cuda_graph",
    "core.guard": "core.health.guard",
    "core.image_ops": "core.learning.image_ops",
    "core.inputs": "core.input.intake",
    "core.layers": "core.model.layers",
    "core.losses": "core.learning.losses",
    "core.memory": "core.learning.replay_memory",
    "core.monitor": "core.health.monitor",
    "core.network": "core.model.network",
    "core.normalization": "core.model.normalization",
    "core.optimizer": "core.learning.optimizer",
    "core.outputs": "tasks.outputs",
    "core.probing": "core.model.probing",
    "core.random": "core.learning.random",
    "core.source": "core.input.source",
    "core.storage": "core.state.storage",
    "core.teacher": "core.learning.teacher",
    "core.tracing": "core.execution.tracing",
    "evaluation.bench": "deploy.bench",
    "evaluation.compare": "runs.compare",
    "evaluation.demo": "runs.demo",
    "evaluation.execute": "runs.execute",
    "evaluation.images": "runs.samples",
    "evaluation.journal": "runs.journal",
    "evaluation.loading": "runs.setup",
    "evaluation.memory": "runs.peak_memory",
    "evaluation.predict": "deploy.predict",
    "evaluation.predict_file": "deploy.label_file",
    "evaluation.results": "runs.results",
    "evaluation.spec": "runs.spec",
    "evaluation.text": "runs.spreadsheet",
    "methods.auto.layers": "methods.auto.aligned_layers",
    "methods.auto.novelty": "methods.auto.stream_screen",
    "methods.auto.spectrum": "methods.auto.input_filter",
    "models.adapted": "deploy.state_files",
    "models.exporting": "deploy.export",
    "reports.study": "studies.views.study",
    "reports.study_figures": "studies.views.figures",
    "reports.study_images": "studies.views.image_studies",
    "reports.study_listing": "studies.views.listing",
    "reports.study_results": "studies.views.stream_results",
    "reports.study_sweep": "studies.views.sweep_tables",
    "reports.study_table": "reports.tables",
    "reports.study_views": "studies.views.study_tables",
    "reports.timings": "studies.views.timings",
    "studies.cluster": "sweeps.cluster",
    "studies.runner": "sweeps.runner",
    "studies.streams": "sweeps.stream_spec",
    "studies.sweep": "sweeps.sweep",
    "studies.sweep_file": "sweeps.sweep_file",
    "studies.sweeping": "sweeps.sweeping",
    "studies.tuning": "sweeps.tuning",
}


class OldPaths(MetaPathFinder, Loader):
    """Answers the import of an old path with the module itself, not a copy."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "driftwise" and old in _NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        new = _NEW_PATHS[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"driftwise.{new}")
