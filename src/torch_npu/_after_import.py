"""Changes to modules that are slow to import and that most programs never use, made once somebody imports them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

Patch = Callable[[ModuleType], object]

_patches: dict[str, Patch] = {}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patches[self.name](module)


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _patches else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


def after_import(patches: Mapping[str, Patch]) -> None:
    """Calls each patch with the module of its name: now, if that has been imported."""
    if not _patches:
        sys.meta_path.insert(0, _PatchingFinder())
    _patches.update(patches)
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
