"""A package named onnxruntime, for a process that has none."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from onnxloom.compat import binding, environment, exceptions, memory, options, values
from onnxloom.executable.signature import ModelMetadata, NodeArg

# The release whose interface this layer follows. Libraries choose what to call by it.
_VERSION = "1.32.0"


def install_stand_in() -> None:
    defined = {"NodeArg": NodeArg, "ModelMetadata": ModelMetadata}
    for module in (binding, environment, memory, options, values):
        defined |= {name: x for name, x in vars(module).items() if name in sys.modules["onnxloom"].__all__}
    _module("onnxruntime", **defined | {"__version__": _VERSION})
    _module("onnxruntime.capi")
    _module("onnxruntime.capi.onnxruntime_inference_collection", **defined)
    errors = {name: type(name, (Exception,), {"__module__": exceptions.HOME}) for name in exceptions.NAMES}
    _module(exceptions.HOME, **defined, **errors)


def _module(path: str, **members: object) -> ModuleType:
    module = sys.modules[path] = module_from_spec(ModuleSpec(path, None, is_package=True))
    vars(module).update(members)
    parent, _, name = path.rpartition(".")
    if parent:
        setattr(sys.modules[parent], name, module)
    return module
