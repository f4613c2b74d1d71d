"""Compiles LLVM text to an object file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm
from blake3 import blake3

from onnxloom.compiler.llvm.writer import LlvmModule
from onnxloom.compiler.lock import compiler_lock
from onnxloom.compiler.targets.target import Target

# The code comes with its vectors and tiles chosen. LLVM's usual pipeline would double the time and gain nothing.
_PASSES = ("sroa", "sccp", "aggressive_dce", "simplify_cfg", "dead_arg_elimination")

# Recent objects, the least recently used first. The key is a digest, because a text is ten times its object's size.
_MOST_OBJECTS = 2048
_objects: dict[tuple[bytes, Target, tuple[str, ...], str], bytes] = {}


def object_file(source: LlvmModule, triple: str) -> bytes:
    key = blake3(source.text.encode()).digest(), source.target, source.exported, triple
    with compiler_lock:
        code = _objects.pop(key) if key in _objects else _compile(source, triple)
        _objects[key] = code
        if len(_objects) > _MOST_OBJECTS:
            del _objects[next(iter(_objects))]
        return code


def assembly(source: LlvmModule, triple: str) -> str:
    machine = _machine(source.target, triple)
    with compiler_lock, _optimized(source, triple, machine) as module:
        return str(machine.emit_assembly(module))


def _compile(source: LlvmModule, triple: str) -> bytes:
    machine = _machine(source.target, triple)
    with _optimized(source, triple, machine) as module:
        return bytes(machine.emit_object(module))


@contextmanager
def _optimized(source: LlvmModule, triple: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    # LLVM's global context would keep every constant and type for good.
    with llvm.create_context() as context, llvm.parse_assembly(source.text, context) as module:
        module.triple = triple
        module.data_layout = str(machine.target_data)
        for function in module.functions:
            if function.name in source.exported:
                function.name = source.symbol(function.name)
                function.visibility = "hidden"
            elif not function.is_declaration:
                function.linkage = "internal"
        module.verify()
        with _PassManager() as passes:
            for name in _PASSES:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
        yield module


class _PassManager(llvm.ModulePassManager):  # type: ignore[misc]
    # llvmlite's class inherits an empty `_dispose` ahead of this one, and so is never freed.
    _dispose = llvm.NewPassManager._dispose


@cache
def _machine(target: Target, triple: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    level = target.abilities
    features = ",".join(f"+{name}" for name in (*level.features, *target.platform.reserved))
    return llvm.Target.from_triple(triple).create_target_machine(level.cpu, features, reloc="pic", codemodel="small")
