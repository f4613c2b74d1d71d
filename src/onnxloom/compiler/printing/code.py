"""The kernels of a scheduled program as LLVM's text or as assembly. One that serves several nodes comes once."""

from collections import defaultdict

from onnxloom.compiler.kernels import Kernel
from onnxloom.compiler.llvm.objects import assembly
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.printing.programs import nodes_text
from onnxloom.compiler.program import Program
from onnxloom.compiler.statements import walk


def code_text(program: Program, *, as_assembly: bool) -> str:
    users = defaultdict[Code, dict[str, None]](dict)
    for kernel in walk(*program.body):
        if isinstance(kernel, Kernel):
            for call in (*kernel.calls, *(kernel.strips.calls if kernel.strips else ())):
                users[call.kernel][nodes_text(kernel.nodes)] = None
    comment = "//" if as_assembly else ";"
    parts = [f"{comment} {program.target}\n"]
    for code, nodes in users.items():
        text = assembly(code.module, program.target.platform.elf_triple) if as_assembly else code.module.text
        parts.append("".join((f"{comment} {code.symbol}\n", *(f"{comment} for {own}\n" for own in nodes), text)))
    return "\n".join(parts).rstrip()
