"""A region as Python calls it. Checking arrays and allocating results here is what makes one row take a microsecond."""

from onnxloom.compiler.entry.objects import Python
from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import abi
from onnxloom.executable.abi import FRAME


def call(target: Target) -> Writer:
    """Takes a context, an arena and a tuple of inputs. Gives a tuple of the early outputs; or a list of them, if the
    rest of the run is the caller's; or None, with the cause in the state's status.

    A status of PAUSED on the way in asks for the list.
    """
    writer = Writer(target, "call", [POINTER, INT64, INT64])
    context, arena, inputs = writer.parameters
    python = Python(writer, writer.load(context, POINTER, abi.PYTHON))
    state = writer.pointer(python.data(arena))
    tape = writer.load(context, POINTER, abi.TAPE)
    must_wait = writer.load(state, INT64, abi.STATUS).binary("eq", abi.PAUSED)
    writer.store(writer.load(context, INT64, 0, abi.PYTHON), state)

    def refuse(condition: Value, status: Integer, *held: Value) -> None:
        with writer.when(condition):
            writer.store(writer.integer(status), state, abi.STATUS)
            python.ret_none(*held)

    n_inputs, n_outputs, n_registers = (writer.load(tape, INT64, word) for word in range(abi.FIRST_ARGUMENT))
    writer.store(writer.integer(0), state, FRAME + abi.ARENA_BYTES)
    refuse(python.size(arena, 0) < n_registers + FRAME, abi.SMALL_ARENA)
    register = writer.variable(writer.integer(FRAME + abi.FIRST_PORT))

    def port(number: Integer) -> tuple[Value, Value, Value, Value]:
        """Its kind, the bytes of an item, its rank and its first register."""
        first = writer.integer(number) * abi.PORT_WORDS + abi.TAPE_HEADER
        kind, item_bytes, rank = (writer.load(tape, INT64, first + word) for word in range(abi.PORT_WORDS))
        own = register.get()
        register.set(own + rank + 1)
        return kind, item_bytes, rank, own

    with writer.loop(0, n_inputs) as number:
        array = python.item(inputs, number)
        (kind, item_bytes, rank, own) = port(number)
        refuse(~python.has_type(array, "ndarray"), abi.BAD_ARRAY)
        is_readable = python.is_dense(array, kind) & python.item_bytes(array).binary("eq", item_bytes)
        refuse(python.rank(array).binary("ne", rank) | ((kind > 0) & ~is_readable), abi.BAD_ARRAY)
        writer.store(python.data(array), state, own)
        with writer.loop(0, rank) as axis:
            writer.store(python.size(array, axis), state, own + axis + 1)
    refuse(writer.call("prepare", [state]) > abi.DONE, abi.BAD_SIZES)
    refuse(python.size(arena, 0) * 8 < writer.load(state, INT64, FRAME + abi.ARENA_BYTES), abi.SMALL_ARENA)
    writer.store(writer.integer(abi.DONE), state, abi.STATUS)
    writer.store(writer.element(state, INT64, python.size(arena, 0)), state, abi.HEAP_END)

    work = writer.load(state, INT64, FRAME + abi.WORK)
    threads = writer.load(writer.load(context, POINTER, abi.GIVENS), INT64)
    most_short_work = (threads > 1).select(writer.integer(abi.LEAST_PARALLEL_WORK), abi.CYCLES_PER_TURN)
    is_long = must_wait | (work > most_short_work)
    results = python.made(python.call("PyTuple_New", n_outputs))
    with writer.loop(0, n_outputs) as number:
        _, _, rank, own = port(n_inputs + number)
        dtype = writer.load(context, INT64, number + abi.OUTPUT_DTYPES)
        array = python.new_array(rank, python.data(arena) + (own + 1) * 8, dtype, results)
        writer.store(python.data(array), state, own)
        python.call("PyTuple_SetItem", results, number, array)
    with writer.when(~is_long):
        thread = writer.variable(writer.integer(0))
        with writer.when(work > abi.LEAST_UNLOCKED_WORK):
            thread.set(python.call("PyEval_SaveThread"))
        status = writer.call("run", [state])
        with writer.when(work > abi.LEAST_UNLOCKED_WORK):
            python.call("PyEval_RestoreThread", thread.get())
        refuse(status > abi.NEEDS_MEMORY, status, results)
        with writer.when(status.binary("eq", abi.DONE)):
            writer.ret(results)
    listed = python.call("PySequence_List", results)
    python.call("Py_DecRef", results)
    writer.ret(listed)
    return writer
