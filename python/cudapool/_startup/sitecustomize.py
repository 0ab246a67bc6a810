"""Run by every Python under `cudapool run` or `dry-run`, which put this folder first on PYTHONPATH.

Right after torch is imported, it installs cudapool, or what follows the job in a dry run.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_IS_DRY_RUN = "CUDAPOOL_DRY_RUN_STEPS" in os.environ
_HUB = "huggingface_hub.hf_api"


class _InstallAfterImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "cudapool":
            # The command's own package, which this interpreter's environment need not have.
            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(_HERE))])
        if name != "torch" and not (_IS_DRY_RUN and name == _HUB):
            return None
        # A search is not yet an import: libraries look for torch without loading it.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return _with_install(spec)
        return None


def _with_install(spec: ModuleSpec) -> ModuleSpec:
    if spec.loader is None:
        return spec
    run_module = spec.loader.exec_module

    def run_and_install(module: ModuleType) -> None:
        run_module(module)
        if module.__name__ == _HUB:
            importlib.import_module("cudapool._dry_run.hub").install(module)
        # A job may also start tools with a CPU build, which has no allocator to replace.
        if module.__name__ == "torch" and module.version.cuda is not None:
            if sys.version_info < (3, 10):  # noqa: UP036 - The job's Python is not the one that installed the package.
                raise RuntimeError(f"cudapool needs Python 3.10 or newer, and {sys.executable} is older.")
            importlib.import_module("cudapool._dry_run.job" if _IS_DRY_RUN else "cudapool.torch").install()

    spec.loader.exec_module = run_and_install  # type: ignore[method-assign]
    return spec


def _run_shadowed_sitecustomize() -> None:
    last_own = max(index for index, folder in enumerate(sys.path) if os.path.abspath(folder) == _HERE)
    spec = PathFinder.find_spec("sitecustomize", sys.path[last_own + 1 :])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _InstallAfterImport())
if _IS_DRY_RUN and sys.version_info >= (3, 10):
    importlib.import_module("cudapool._dry_run.network").install()
    importlib.import_module("cudapool._dry_run.by_path").install()
_run_shadowed_sitecustomize()
