"""Python's `str.lower`. onnxruntime goes letter by letter, and differs for two capitals, so those are replaced."""

from collections.abc import Callable, Collection
from dataclasses import replace

from onnx import GraphProto, TensorProto, helper

from onnxloom.converting.loops import any_of
from onnxloom.converting.writer import BOOL, INT64, Matrix, Writer, elementwise, where
from onnxloom.graph.element_types import code_of
from onnxloom.values import STRING

_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
_FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"
_INNER_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"
_DOTTED_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"
# The letters that have a case, and what Unicode skips in looking for one beside a sigma.
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}]"
_SKIPPED = r"[\p{Mn}\p{Me}\p{Cf}\p{Lm}\p{Sk}'.:\x{b7}\x{387}\x{2018}\x{2019}]*"

# From the text before a letter and the text after it.
Replacement = Callable[[Matrix, Matrix], Matrix | str]


def lower_case(texts: Matrix, letters: Collection[str]) -> Matrix:
    """`texts` is a vector. Which small sigma it gets matters only if one is among the `letters` that are looked for."""
    if _FINAL_SIGMA in letters or _INNER_SIGMA in letters:
        texts = _replaced(texts, _SIGMA, _small_sigma)
    texts = _replaced(texts, _DOTTED_I, lambda before, after: _DOTTED_I.lower())
    return texts.op("StringNormalizer", case_change_action="LOWER", is_case_sensitive=1, locale="C.UTF-8")


def _small_sigma(before: Matrix, after: Matrix) -> Matrix:
    follows_letter = before.op("RegexFullMatch", dtype=BOOL, pattern=f"(?s).*{_CASED}{_SKIPPED}")
    precedes_letter = after.op("RegexFullMatch", dtype=BOOL, pattern=f"(?s){_SKIPPED}{_CASED}.+")
    return where(elementwise("And", follows_letter, precedes_letter.op("Not")), _FINAL_SIGMA, _INNER_SIGMA)


def _replaced(texts: Matrix, letter: str, replacement: Replacement) -> Matrix:
    """Most batches lack the letter, and are spared the loop."""

    def branch(write: Callable[[Matrix], Matrix]) -> GraphProto:
        writer = Writer(texts.writer.fresh("branch"), ())
        result = helper.make_tensor_value_info(write(replace(texts, writer=writer)).name, TensorProto.STRING, [None])
        return helper.make_graph(writer.nodes, "branch", [], [result], writer.constants)

    has_letter = texts.op("RegexFullMatch", dtype=BOOL, pattern=f"(?s).*{letter}.*")
    return any_of(has_letter).op(
        "If",
        dtype=STRING,
        then_branch=branch(lambda own: _replaced_in_turns(own, letter, replacement)),
        else_branch=branch(lambda own: own.op("Identity")),
    )


def _replaced_in_turns(texts: Matrix, letter: str, replacement: Replacement) -> Matrix:
    """Each turn moves a text's part up to the next `letter`. One more at its end makes that there always is one."""
    outer = texts.writer
    inner = Writer(outer.fresh("lower"), ())
    done, rest = (Matrix(inner, inner.fresh(name), STRING, 1) for name in ("done", "rest"))
    parts, counts = inner.fresh("parts"), inner.fresh("counts")
    inner.nodes.append(helper.make_node("StringSplit", [rest.name], [parts, counts], delimiter=letter, maxsplit=1))
    head, tail = (Matrix(inner, parts, STRING, 1).op("Gather", inner.constant(n, INT64), axis=1) for n in (0, 1))
    before, is_inside = elementwise("StringConcat", done, head), tail.equals("").op("Not")
    results = [
        is_inside.astype(INT64).op("ReduceSum", keepdims=0) > 0,
        elementwise("StringConcat", before, where(is_inside, replacement(before, tail), "")),
        where(is_inside, tail, letter),
    ]
    inputs = [helper.make_tensor_value_info(inner.fresh("turn"), TensorProto.INT64, [])]
    inputs.append(helper.make_tensor_value_info(inner.fresh("goes_on"), TensorProto.BOOL, []))
    inputs += [helper.make_tensor_value_info(value.name, TensorProto.STRING, [None]) for value in (done, rest)]
    outputs = [
        helper.make_tensor_value_info(r.name, code_of(r.dtype), [] if r.dtype == BOOL else [None]) for r in results
    ]
    body = helper.make_graph(inner.nodes, "replace", inputs, outputs, inner.constants)
    nothing = where(texts.equals(""), "", "")
    has_rows = texts.op("Size", dtype=INT64) > 0
    starts = ["", has_rows.name, nothing.name, elementwise("StringConcat", texts, letter).name]
    outer.nodes.append(
        helper.make_node("Loop", starts, [result := outer.fresh("text"), outer.fresh("rest")], body=body)
    )
    return Matrix(outer, result, STRING, 1)
