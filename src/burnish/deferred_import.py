"""Defer the execution of modules that a dependency imports but Burnish rarely needs.

onnx-ir imports SymPy for arithmetic on named dimensions, which takes longer than converting ResNet-50.
`importlib.util.LazyLoader` cannot defer it, because an `import` statement reads `__spec__`, which triggers the load.
"""

import importlib.machinery
import importlib.util
import sys
from typing import Any


def defer_sympy() -> None:
    """Register SymPy, and the onnx-ir module that reads it at import time, to be executed on first use."""
    onnx_ir = importlib.util.find_spec("onnx_ir")
    assert onnx_ir is not None
    finder = importlib.machinery.PathFinder
    _defer_module(importlib.util.find_spec("sympy"))
    _defer_module(finder.find_spec("onnx_ir._symbolic_shapes", onnx_ir.submodule_search_locations))


def _defer_module(spec: importlib.machinery.ModuleSpec | None) -> None:
    """Put the real module of `spec` into `sys.modules`, and execute it when one of its attributes is first read."""
    if spec is None or spec.loader is None or spec.name in sys.modules:
        return
    module, loader = importlib.util.module_from_spec(spec), spec.loader
    namespace = vars(module)
    # Importing a submodule reads `__path__`, which must execute the package first.
    withheld = {name: namespace.pop(name) for name in ("__path__",) if name in namespace}

    def execute_module(name: str) -> Any:
        del namespace["__getattr__"]
        namespace.update(withheld)
        loader.exec_module(module)
        return getattr(module, name)

    namespace["__getattr__"] = execute_module
    sys.modules[spec.name] = module
