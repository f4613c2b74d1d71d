"""The int64 words that native code shares with its callers.

A *tape* is the constant description of a region: a header, its ports, a program that computes sizes, and its kernel
calls, some of which jump. A *state* is the start of a run's arena: a few words, then the *frame*, whose registers hold
every size and address. The size program fills the frame, and an argument of a kernel is the sum of two registers and a
number.

A host binds the inputs, calls `prepare`, binds the early outputs, and calls `run` until it is DONE. It answers
NEEDS_MEMORY with a new HEAP of at least NEEDED_BYTES. Then it copies the late outputs, whose sizes the run has found.
"""

# What a function gives. A run can go on after the second and the third.
DONE, PAUSED, NEEDS_MEMORY, BAD_INDEX, BAD_SIZES, BAD_ARRAY, SMALL_ARENA = range(7)

# The start of every executable's table of functions. Its kernels follow.
ENTRIES = ("prepare", "run", "assist", "watch", "offer", "withdraw", "call", "compute_sizes")

# A tape's header. It counts the early outputs only. FIRST_ARGUMENT is a register, and the last four are positions on
# the tape. What follows BLOCK_SIZES is computed again for each block of rows.
N_INPUTS, N_OUTPUTS, N_REGISTERS, FIRST_ARGUMENT, SIZES, BLOCK_SIZES, SIZES_END, FIRST_CALL, TAPE_HEADER = range(9)
# The inputs and then the outputs follow the header. A kind of 0 accepts any dtype: only the shape is read.
KIND, ITEM_BYTES, RANK, PORT_WORDS = range(4)
# An instruction of the size program, and its operations. REQUIRE's second word numbers a guard.
OPERATION, RESULT, FIRST, SECOND, SIZE_WORDS = range(5)
NUMBER, ADD, MULTIPLY, LEAST, MOST, AT_MOST, EQUAL, REQUIRE, GIVEN, EITHER, QUOTIENT = range(11)
# From SIZES_END to FIRST_CALL lie the kernels' arguments: each is two registers and a number, to be added up.
ARGUMENT_WORDS = 3
# A kernel call. Its ARGUMENTS start at that register; CYCLES and SKIPPED are registers too. OUTPUTS has a bit for each
# output that needs the call, and SECTION numbers its section. A kernel of -1 ends the tape.
KERNEL, ARGUMENTS, JUMP_TO, CYCLES, IS_DIVISIBLE, OUTPUTS, SECTION, SKIPPED, CALL_WORDS = range(9)
# The section of a call that only computes sizes.
NO_SECTION = -2
# The outputs past the last of these bits share that one. A call that always runs has the sign bit too.
OUTPUT_BITS, ALWAYS = 63, -(2**63)
# After the calls lie the segments of the size program that run between them. Each has a header: the positions where its
# instructions, its reservations and its arguments end, the register of its first argument, and that of its work.
SEGMENT_HEADER = 5
# A reservation is five registers: the address to set, a slot's offset with its capacity after it, the bytes that it
# must hold, the bytes to take if it has to move, and those that must then move with it.
RESERVATION_WORDS = 5

# A state. The caller sets the first four; GIVENS leads to the number of threads and the address of each constant pool.
TAPE, FUNCTIONS, GIVENS, WANTED, STATUS, GUARD, LEADER, POSITION, SLICE, TEAM, IS_STEPPING = range(11)
# The addresses between which memory is free. The caller sets the second.
HEAP, HEAP_END, NEEDED_BYTES = range(11, 14)
# On a cache line of their own, the words that threads share in their leader's state.
NEXT_ROW, IS_OVER, FAULTS, HELPERS, SHARED_END = range(16, 21)
# Boards offer a call's parallel tasks. Each has two lines to itself, since some processors fetch lines in pairs.
BOARDS, BOARD_WORDS, MOST_BOARDS = 32, 16, 8
# A board's range of the call's N_TASKS stops at TASKS_END, and its last UNCLAIMED ones are still to be had.
UNCLAIMED, UNFINISHED, ON_OFFER, TASKS_END, N_TASKS = range(5)
FRAME = BOARDS + MOST_BOARDS * BOARD_WORDS
# The first registers. From FIRST_PORT on, each port has its address and then its shape.
ZERO, ARENA, ALL_ROWS, BLOCK_ROWS, FIRST_ROW, ROWS, ARENA_BYTES, WORK, FIRST_PORT = range(9)

# A worker's mailbox.
BOX_STATE, IS_AWAKE, BOX_FUNCTION, BOX_ARGUMENT = range(4)

# Work is in rough cycles. After about a tenth of a second of it, Python gets a turn to notice Ctrl-C.
CYCLES_PER_TURN, CYCLES_PER_CALL = 300_000_000, 30
# Waking a thread takes tens of microseconds, and handing a task to a waiting one about one.
LEAST_PARALLEL_WORK = 600_000
LEAST_DIVIDED_WORK = 20_000
# Taking the interpreter's lock back costs more than a shorter run.
LEAST_UNLOCKED_WORK = 10_000

# What the functions that handle Python's objects get in a table: these facts, then these functions of its C API.
PYTHON_FACTS = ("header_bytes", "tuple_items", "None", "ndarray", "str", "int64", "PyArray_Empty")
PYTHON_FUNCTIONS = (
    "PyTuple_New",
    "PyTuple_SetItem",
    "PySequence_List",
    "PyList_New",
    "PyList_SetItem",
    "PyDict_Copy",
    "PyDict_GetItem",
    "PyDict_SetItem",
    "PyFloat_FromDouble",
    "PyLong_AsSsize_t",
    "Py_IncRef",
    "Py_DecRef",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
)
# The context of `call` is the first four words of a state, then that table, then the dtype of each output.
PYTHON, OUTPUT_DTYPES = 4, 5


def output_bit(number: int) -> int:
    return 1 << min(number, OUTPUT_BITS - 1)
