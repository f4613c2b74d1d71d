"""Compiles LLVM text to an object file."""

from functools import cache, lru_cache

import llvmlite.binding as llvm

from onnxloom.compiler.llvm.writer import Module
from onnxloom.compiler.lock import compiler_lock
from onnxloom.compiler.targets.target import LEVELS, Target

# The code comes with its vectors and tiles chosen. LLVM's usual pipeline would double the time and gain nothing.
_PASSES = ("sroa", "sccp", "aggressive_dce", "simplify_cfg", "dead_arg_elimination")


@lru_cache(maxsize=2048)
def object_file(source: Module, triple: str) -> bytes:
    machine = _machine(source.target, triple)
    with compiler_lock, llvm.parse_assembly(source.text) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        for function in module.functions:
            if function.name in source.exported:
                function.name, function.visibility = source.symbol(function.name), "hidden"
            elif not function.is_declaration:
                function.linkage = "internal"
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
        return bytes(machine.emit_object(module))


@cache
def _machine(target: Target, triple: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    level = LEVELS[target.level]
    features = ",".join(f"+{name}" for name in (*level.features, *target.reserved))
    return llvm.Target.from_triple(triple).create_target_machine(level.cpu, features, reloc="pic", codemodel="small")
