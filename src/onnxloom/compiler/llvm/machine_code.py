"""Compiles LLVM text to functions in this process, through a cache of object files on disk."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from onnxloom.compiler.native.processor import processor
from onnxloom.errors import OnnxLoomError
from onnxloom.graph.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size
_addresses: dict[str, int] = {}

# Held for all compilation, and across fork, so that no child inherits half-made state or a lock with no owner.
compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
    )


def function_address(identity: str, make_module: Callable[[], tuple[str, str]]) -> int:
    """The address of a function, which lasts as long as the process.

    `make_module` gives LLVM text and the function's name. It is called only if no code is cached for `identity`.
    """
    key = hashlib.sha256(f"{llvmlite.__version__} {processor()} {identity}".encode()).hexdigest()[:32]
    with compiler_lock:
        if key not in _addresses:
            symbol, path = f"onnxloom_{key}", _cache_folder() / f"{key}.o"
            code = _read(path)
            if code is None:
                code = _compile(*make_module(), symbol)
                _write(path, code)
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[key] = engine.get_function_address(symbol)
        return _addresses[key]


def _cache_folder() -> Path:
    return Path(os.environ.get("ONNXLOOM_CACHE_DIR") or platformdirs.user_cache_dir("onnxloom"))


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    # With nowhere to write, each process compiles for itself.
    with contextlib.suppress(OSError, OnnxLoomError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)


def _new_machine() -> llvm.TargetMachine:
    cpu = processor()
    # Position-independent code in the small model reads its constants without first loading their addresses.
    model = {"reloc": "pic", "codemodel": "small"} if cpu.triple.startswith("x86_64") and os.name != "nt" else {}
    return llvm.Target.from_triple(cpu.triple).create_target_machine(cpu.name, cpu.features, jit=True, **model)


_compiling_machine = cache(_new_machine)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())


def _compile(text: str, name: str, symbol: str) -> bytes:
    machine, module = _compiling_machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code comes with its vectors and tiles chosen.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    # Loading code that calls what this process may lack would abort it.
    if foreign := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"a kernel calls {foreign}")
    return bytes(machine.emit_object(module))
