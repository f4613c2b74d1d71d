"""A step that has no rule here: its export is tried on the sample, and the output that fits joins the graph."""

import inspect
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import product
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from onnxloom.converting.arithmetic import codes, looked_up
from onnxloom.converting.estimator import as_matrix, call, is_classifier, plain_classes
from onnxloom.converting.exports import MEMBER, Export, Member, Slot, base_with_converter, exported
from onnxloom.converting.features import Column, Features, column_types, columns_of, is_gap, joined
from onnxloom.converting.tracing.calls import traced
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_a, is_users
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, Matrix, side_by_side
from onnxloom.errors import sentence
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import STRING, DType, Tensor

if TYPE_CHECKING:
    from onnxloom.converting.conversion import Conversion

_CLOSE = 1e-6
_NO_CONVERTER = "no converter is known for its class"
_ADVICE = "Register one with skl2onnx.update_registered_converter"


class _Tried(NamedTuple):
    """An export, with each output's value for the sample and what each of its members got."""

    export: Export
    slots: Sequence[Slot]
    values: dict[str, Tensor]
    samples: dict[int, Tensor]


class _Reading(NamedTuple):
    """One way to read a method's answer: the last `width` columns of some outputs side by side, times `sign`."""

    error: float
    tried: _Tried
    outputs: Sequence[str]
    width: int
    sign: int


def transformed(conversion: "Conversion", step: Any, x: Features) -> Matrix | Sequence[Column]:
    """A user's class that has no converter is followed as a function is."""
    if not is_users(step) or base_with_converter(step) is not None:
        return _written(conversion, _best_reading(conversion, step, x, "transform"), x)
    try:
        # On a copy, since it may keep what it is given.
        return traced(MethodType(inspect.unwrap(type(step).transform), copy(step)), {}, x)
    except UnreadableError as error:
        raise UnreadableError(f"{_NO_CONVERTER}, and {error}. {_ADVICE}") from None


def predicted(conversion: "Conversion", step: Any, x: Features, method: str) -> Matrix | None:
    if method != "predict" or not hasattr(step, "classes_"):
        return _written(conversion, _best_reading(conversion, step, x, method), x)
    has_scores = hasattr(step, "predict_proba") or hasattr(step, "decision_function")
    # One against one is a vote, whose label need not be the class with the best score.
    if has_scores and not is_users(step) and not is_a(step, "sklearn", "OneVsOneClassifier"):
        return None
    best = _best_reading(conversion, step, x, method)
    if has_scores and best.error and is_users(step):
        return None
    labels, classes = _written(conversion, best, x), plain_classes(step)
    return codes(labels if labels.dtype == STRING else labels.astype(INT64), list(classes), range(len(classes)), 0)


def _best_reading(conversion: "Conversion", step: Any, x: Features, method: str) -> _Reading:
    """skl2onnx does not say which output answers which method, nor which inputs a converter takes."""
    want, readings, failures = call(step, method, x.sample), list[_Reading](), []
    if isinstance(want, list):
        raise UnreadableError("it has several sets of classes")
    if (known := base_with_converter(step)) is None:
        raise UnreadableError(f"{_NO_CONVERTER}. {_ADVICE}")
    for slots in _layouts(step, x):
        try:
            readings += _readings(
                _tried(exported(known, method, slots, conversion.has_rule), slots, x), as_matrix(want)
            )
        except UnreadableError:
            raise
        except Exception as error:
            failures.append(sentence(error).rstrip("."))
        if any(reading.error < _CLOSE for reading in readings):
            break
    if not readings:
        failure = failures[:2][-1] if failures else "none of its outputs fits"
        raise UnreadableError(f"skl2onnx cannot write its {method}: {failure}")
    return min(readings, key=lambda reading: reading.error)


def _layouts(step: Any, x: Features) -> Iterator[list[Slot]]:
    """One matrix is the usual. A user's converter may want whole numbers, text, or an input for each column."""
    every, texts = range(len(x.columns)), [column.is_text for column in x.columns]
    if any(column.is_time for column in x.columns):
        raise UnreadableError("it gets dates where numbers are needed")
    if not any(texts):
        yield from ([Slot("X", dtype, every)] for dtype in (FLOAT64, FLOAT32))
    if not is_users(step):
        if any(texts):
            raise UnreadableError("it is not a step that is known to take text")
        return
    if all(texts):
        yield [Slot("X", STRING, every)]
    are_whole = [getattr(kind, "kind", "") in ("i", "u") for kind in column_types(x.sample)]
    if all(are_whole):
        yield [Slot("X", INT64, every)]
    names = list(map(str, x.names)) or [f"x{place}" for place in every]
    for dtype, keeps_whole in product((FLOAT64, FLOAT32), {False, any(are_whole)}):
        dtypes = [STRING if texts[n] else INT64 if keeps_whole and are_whole[n] else dtype for n in every]
        yield [Slot(names[place], dtypes[place], [place]) for place in every]


def _tried(export: Export, slots: Sequence[Slot], x: Features) -> _Tried:
    samples, cells, graph = dict[int, Tensor](), as_matrix(x.sample), export.model.graph

    def member(rows: Tensor, *, number: int) -> Tensor:
        samples[number] = rows
        return _members_answer(export.members[number], rows)

    feeds = {info.name: _fed(cells[:, slot.places], slot.dtype) for info, slot in zip(graph.input, slots, strict=True)}
    # A ZipMap's dicts are of no use here.
    zipped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ZipMap"}
    names = [zipped.get(output.name, output.name) for output in graph.output]
    values = InferenceSession(export.model, engine="numpy", operators={MEMBER: member}).run(names, feeds)
    return _Tried(
        export, slots, {n: np.reshape(v, (len(cells), -1)) for n, v in zip(names, values, strict=True)}, samples
    )


def _fed(cells: Tensor, dtype: DType) -> Tensor:
    return np.where(np.vectorize(is_gap)(cells), "", cells.astype(STRING)) if dtype == STRING else cells.astype(dtype)


def _members_answer(member: Member, rows: Tensor) -> Tensor:
    """In the form that skl2onnx's converters give."""
    answer = call(member.estimator, member.method, rows.copy())
    if member.method == "predict" and is_classifier(member.estimator):
        places = as_matrix(answer) == np.asarray(member.estimator.classes_)
        return plain_classes(member.estimator)[places.argmax(1)]
    scores = as_matrix(answer).astype(member.dtype)
    return np.hstack([-scores, scores]) if member.method == "decision_function" and scores.shape[1] == 1 else scores


def _readings(tried: _Tried, want: Tensor) -> Iterator[_Reading]:
    width, names = want.shape[1], list(tried.values)
    choices = [[name] for name in names]
    if len(names) > 1 and all(value.dtype != STRING for value in tried.values.values()):
        choices.append(names)
    for outputs, sign in product(choices, (1, -1)):
        found = np.hstack([tried.values[name] for name in outputs])
        if found.shape[1] != width and (found.shape[1], width) != (2, 1):
            continue
        found = found[:, -width:]
        if found.dtype.kind in "OU" or any(isinstance(cell, str) for cell in want[0].tolist()):
            error = np.mean(found.astype(str) != want.astype(str))
        else:
            numbers = want.astype(FLOAT64)
            errors = np.nan_to_num(np.abs(sign * found - numbers) / (1 + np.abs(numbers)), nan=1)
            error = np.where(np.isnan(found) & np.isnan(numbers), 0, errors).mean()
        yield _Reading(float(error), tried, outputs, width, sign)


def _written(conversion: "Conversion", best: _Reading, x: Features) -> Matrix:
    writer, (export, slots, values, samples) = conversion.writer, best.tried
    prefix = f"{writer.fresh('step')}_"
    _add_prefix(graph := export.model.graph, prefix)
    writer.constants += graph.initializer
    for info, slot in zip(graph.input, slots, strict=True):
        columns = [x.columns[place] for place in slot.places]
        source = side_by_side([c.alone() for c in columns]) if slot.dtype == STRING else joined(columns, slot.dtype)
        writer.nodes.append(onnx.helper.make_node("Identity", [source.name], [info.name]))
    for node in graph.node:
        if (node.domain, node.op_type) != MEMBER:
            writer.nodes.append(node)
        elif (number := node.attribute[0].i) in samples:
            member, sample = export.members[number], samples[number]
            rows = Matrix(writer, node.input[0], member.dtype, sample.shape[1]).inexact()
            answer = _member_written(conversion, member, Features(columns_of(rows), sample))
            writer.nodes.append(onnx.helper.make_node("Identity", [answer.name], node.output))
    parts = [
        Matrix(writer, prefix + n, values[n].dtype, 0).inexact().reshaped(values[n].shape[1]) for n in best.outputs
    ]
    whole = side_by_side(parts)
    chosen = whole.take(range(whole.width - best.width, whole.width))
    return chosen if best.sign > 0 else -chosen


def _member_written(conversion: "Conversion", member: Member, x: Features) -> Matrix:
    """As `_members_answer`."""
    if member.method == "transform":
        return conversion.transformed(member.estimator, x).numbers(member.dtype)
    answer = conversion.answer(member.estimator, member.method, x)
    if member.method == "predict" and is_classifier(member.estimator):
        labels = looked_up(plain_classes(member.estimator), answer)
        return labels.op("Reshape", conversion.writer.constant([-1], INT64))
    scores = answer.astype(member.dtype)
    return side_by_side([-scores, scores]) if member.method == "decision_function" and scores.width == 1 else scores


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """onnx's own function misses the outer values that a nested body reads."""
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *graph.node):
        named.name = named.name and prefix + named.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _add_prefix(attribute.g, prefix)
