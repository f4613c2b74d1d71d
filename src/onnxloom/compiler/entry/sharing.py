"""Shares one kernel's parallel tasks among a team of threads.

Each thread has a board with a range of the tasks, whose rows it probably has in cache, and turns to the others' when
that is empty. A line that passes between cores can take a quarter of a microsecond, so a task touches only its board.
"""

from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.routines.convention import GO_ON
from onnxloom.compiler.targets.instructions import pause
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import abi

# A long kernel has several tasks for each thread, so that one on a slower core holds the others up less.
_TASK_CYCLES = 40_000
_MOST_TASKS_EACH = 8


def call_kernel(state: Value, functions: Value, call: Value, task: Integer, n_tasks: Integer, thread: Integer) -> Value:
    writer = state.writer
    arguments = writer.element(state, INT64, writer.load(call, INT64, abi.ARGUMENTS) + abi.FRAME)
    kernel = writer.load(functions, POINTER, writer.load(call, INT64, abi.KERNEL))
    return writer.call(kernel, [arguments, functions, *map(writer.integer, (task, n_tasks, thread))])


def share_slice(state: Value, call: Value, cycles: Value, number: Value, n_slices: Value) -> Value:
    """Runs a slice of a call with the team, and gives its status. No helper is sure to come."""
    writer = state.writer
    team, functions = writer.load(state, INT64, abi.TEAM), writer.load(state, POINTER, abi.FUNCTIONS)
    count = team * (cycles / (team * _TASK_CYCLES)).intrinsic("smax", 1).intrinsic("smin", _MOST_TASKS_EACH)
    n_boards = _count_boards(state)
    with writer.loop(0, n_boards) as own:
        board = _board(state, own)
        start, stop = (count * edge / n_boards for edge in (own, own + 1))
        writer.store(call, board, abi.ON_OFFER)
        writer.store(number * count + stop, board, abi.TASKS_END)
        writer.store(n_slices * count, board, abi.N_TASKS)
        writer.store(stop - start, board, abi.UNFINISHED)
        writer.atomic_store(stop - start, board, abi.UNCLAIMED)
    writer.call("run_tasks", [state, functions, n_boards, writer.integer(0)])
    # Whatever is left, another thread has begun.
    with writer.loop(0, n_boards) as own:
        board = _board(state, own)
        with writer.while_(lambda: writer.atomic_load(board, abi.UNFINISHED) > 0):
            pause(writer)
    return writer.atomic_load(state, abi.FAULTS)


def run_tasks(target: Target) -> Writer:
    """Claims and runs the tasks on each board in turn, from the thread's own."""
    writer = Writer(target, "run_tasks", [POINTER, POINTER, INT64, INT64])
    state, functions, n_boards, thread = writer.parameters
    with writer.loop(thread, thread + n_boards) as turn:
        board = _board(state, writer.integer(turn).binary("rem", n_boards))
        left = writer.variable(writer.atomic_load(board, abi.UNCLAIMED))
        with writer.while_(lambda: left.get() > 0):
            # The offer may be a later one by now. Whichever it is, it stands until this task is finished.
            with writer.when(writer.compare_exchange(board, abi.UNCLAIMED, left.get(), left.get() - 1)):
                end, n_tasks = (writer.load(board, INT64, word) for word in (abi.TASKS_END, abi.N_TASKS))
                call = writer.load(board, POINTER, abi.ON_OFFER)
                status = call_kernel(state, functions, call, end - left.get(), n_tasks, thread)
                with writer.when(status.binary("ne", GO_ON)):
                    writer.atomic_add(state, abi.FAULTS, status)
                writer.atomic_add(board, abi.UNFINISHED, -1)
            left.set(writer.atomic_load(board, abi.UNCLAIMED))
    writer.ret(abi.DONE)
    return writer


def assist(target: Target) -> Writer:
    """Takes tasks of the kernels that another thread runs from the same state, until that run is over."""
    writer = Writer(target, "assist", [POINTER])
    (state,) = writer.parameters
    thread = writer.atomic_add(state, abi.HELPERS, 1) + 1
    # These lie beside words that the leader keeps writing, so they are read once.
    functions, n_boards = writer.load(state, POINTER, abi.FUNCTIONS), _count_boards(state)
    board = _board(state, thread.binary("rem", n_boards))
    with writer.while_(lambda: writer.atomic_load(state, abi.IS_OVER).binary("eq", 0)):
        with writer.when(writer.atomic_load(board, abi.UNCLAIMED) > 0):
            writer.call("run_tasks", [state, functions, n_boards, thread])
        pause(writer)
    writer.ret(abi.DONE)
    return writer


def _count_boards(state: Value) -> Value:
    return state.writer.load(state, INT64, abi.TEAM).intrinsic("smin", abi.MOST_BOARDS)


def _board(state: Value, number: Integer) -> Value:
    return state.writer.element(state, INT64, number * abi.BOARD_WORDS + abi.BOARDS)
