"""Strings to codes and scores to dicts: the loops over Python's objects that a table's rows need."""

from functools import cache

from onnxloom.compiler.entry.objects import Python
from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, INT64, POINTER
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.targets.target import Target


@cache
def text_codes(target: Target) -> Code:
    """From a dict of codes and a tuple of arrays of strings to one of arrays of codes; or None, for other values."""
    writer = Writer(target, "text_codes", [POINTER, INT64, INT64])
    table, codes, texts = writer.parameters
    python = Python(writer, table)
    results = python.made(python.call("PyTuple_New", python.length(texts)))
    with writer.loop(0, python.length(texts)) as number:
        text = python.item(texts, number)
        count = writer.variable(writer.integer(1))
        with writer.when(~python.has_type(text, "ndarray")):
            python.ret_none(results)
        with writer.when(~python.is_dense(text, ord("O"))):
            python.ret_none(results)
        with writer.loop(0, python.rank(text)) as axis:
            count.set(count.get() * python.size(text, axis))
        array = python.new_array(python.rank(text), python.shape(text), python["int64"], results)
        python.call("PyTuple_SetItem", results, number, array)
        items, found = writer.pointer(python.data(text)), writer.pointer(python.data(array))
        with writer.loop(0, count.get()) as index:
            # Strings lie all over the heap. Past the end, this asks for the last one again.
            ahead = writer.load(items, INT64, (writer.integer(index) + 8).intrinsic("smin", count.get() - 1))
            writer.prefetch(writer.pointer(ahead), INT64, 1)
            item = writer.load(items, INT64, index)
            with writer.when(~python.has_type(item.binary("eq", 0).select(python["None"], item), "str")):
                python.ret_none(results)
            code = python.call("PyDict_GetItem", codes, item)
            writer.store(writer.integer(-1), found, index)
            with writer.when(code.binary("ne", 0)):
                writer.store(python.call("PyLong_AsSsize_t", code), found, index)
    writer.ret(results)
    return writer.compile()


@cache
def zip_map(target: Target) -> Code:
    """From a tuple of a dict and its keys, and a matrix of floats, to a filled copy for each row; or None."""
    writer = Writer(target, "zip_map", [POINTER, INT64, INT64])
    table, parts, scores = writer.parameters
    python = Python(writer, table)
    with writer.when(~python.has_type(scores, "ndarray")):
        python.ret_none()
    width = python.length(parts) - 1
    item_bytes = python.item_bytes(scores)
    is_known = item_bytes.binary("eq", 4) | item_bytes.binary("eq", 8)
    with writer.when(~(python.is_dense(scores, ord("f")) & python.rank(scores).binary("eq", 2) & is_known)):
        python.ret_none()
    with writer.when(python.size(scores, 1).binary("ne", width)):
        python.ret_none()
    data = writer.pointer(python.data(scores))
    maps = python.made(python.call("PyList_New", python.size(scores, 0)))
    with writer.loop(0, python.size(scores, 0)) as row:
        own = python.made(python.call("PyDict_Copy", python.item(parts, 0)), [maps])
        python.call("PyList_SetItem", maps, row, own)
        with writer.loop(0, width) as column:
            number = writer.variable(writer.constant(0, FLOAT64))
            for dtype in (FLOAT32, FLOAT64):
                with writer.when(item_bytes.binary("eq", dtype.itemsize)):
                    number.set(writer.load(data, dtype, width * row + column).cast(FLOAT64))
            score = python.made(python.call("PyFloat_FromDouble", number.get()), [maps])
            python.call("PyDict_SetItem", own, python.item(parts, writer.integer(column) + 1), score)
            python.call("Py_DecRef", score)
    writer.ret(maps)
    return writer.compile()
