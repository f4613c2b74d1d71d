"""One step as skl2onnx writes it, with a converter of its own or one that the user registered.

The members of such a step are written by the rules here. For each, skl2onnx is given a converter that leaves one node
in MEMBER's domain. It is given for that export alone, so the user's own exports do not change.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

import onnx
from onnx import inliner

from onnxloom.converting.estimator import is_classifier, plain_classes
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_users
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, OPSET
from onnxloom.graph.model import ML
from onnxloom.values import STRING, DType

MEMBER = ("onnxloom.converting", "Member")
_MEMBER_OPTIONS = {"zipmap": [True, False], "nocl": [True, False], "raw_scores": [True, False]}


class Slot(NamedTuple):
    """An input of the export, and the places of the step's columns that it takes."""

    name: str
    dtype: DType
    places: Sequence[int]


class Member(NamedTuple):
    """Its node takes a matrix and gives the answer of `method`, both of `dtype`."""

    estimator: Any
    method: str
    dtype: DType


class Export(NamedTuple):
    """A member's node has its place among the `members` as the attribute `number`."""

    model: onnx.ModelProto
    members: list[Member]


def has_converter(step: Any) -> bool:
    return hasattr(step, "onnx_converter") or type(step) in _aliases()


def base_with_converter(step: Any) -> Any:
    """A copy of the step as the nearest of its classes that has a converter, or None."""
    if has_converter(step):
        return step
    if (kind := next((kind for kind in type(step).__mro__ if kind in _aliases()), None)) is None:
        return None
    twin = copy(step)
    twin.__class__ = kind
    return twin


def exported(step: Any, method: str, slots: Sequence[Slot], has_rule: Callable[[Any], bool]) -> Export:
    from skl2onnx import convert_sklearn
    from skl2onnx.common._registration import get_converter

    allowed = (get_converter(alias).get_allowed_options() if (alias := _aliases().get(type(step))) else None) or {}
    wanted = {"zipmap": False, "raw_scores": method == "decision_function"}
    options = {name: value for name, value in wanted.items() if name in allowed and value in (allowed[name] or [value])}
    inputs = [(slot.name, _tensor_types()[slot.dtype]([None, len(slot.places)])) for slot in slots]
    # skl2onnx's own wrappers know their members of scikit-learn too well to take others in their place.
    held = [m for m in _held_by(step, set()) if has_rule(m) and (is_users(step) or not has_converter(m))]
    kinds, members = {type(member) for member in held} - {type(step)}, list[Member]()
    with warnings.catch_warnings(), _registered(kinds, members) as converters:
        warnings.simplefilter("ignore")
        model = convert_sklearn(
            step,
            "step",
            inputs,
            target_opset={"": OPSET, ML: 3},
            options={id(step): options},
            custom_conversion_functions=converters,
        )
    model = inliner.inline_local_functions(model) if model.functions else model
    if any(slot.dtype == FLOAT64 for slot in slots) and any(map(_is_for_float32, model.graph.node)):
        raise TypeError("these operators are for float32")
    # The nodes are to stand among those of one opset, whatever older one the export claims.
    for entry in model.opset_import:
        entry.version = entry.version if entry.domain else OPSET
    onnx.checker.check_model(model)
    return Export(model, members)


def _is_for_float32(node: onnx.NodeProto) -> bool:
    return node.domain == ML and node.op_type not in ("ArrayFeatureExtractor", "LabelEncoder")


def _aliases() -> dict[type, str]:
    try:
        from skl2onnx._supported_operators import sklearn_operator_name_map
    except ImportError:
        raise UnreadableError("it needs skl2onnx. Install onnxloom[convert]") from None
    return sklearn_operator_name_map


def _tensor_types() -> dict[DType, Any]:
    from skl2onnx.common import data_types as types

    numbers = {FLOAT64: types.DoubleTensorType, FLOAT32: types.FloatTensorType, INT64: types.Int64TensorType}
    return numbers | {STRING: types.StringTensorType}


def _held_by(value: Any, seen: set[int]) -> Iterator[Any]:
    """The estimators among its attributes, in lists and dicts too."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, list | tuple | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif hasattr(value, "get_params") and not isinstance(value, type):
        inner = list(vars(value).values())
        yield value
    else:
        return
    for item in inner:
        yield from _held_by(item, seen)


@contextmanager
def _registered(kinds: set[type], members: list[Member]) -> Iterator[dict[type, Any]]:
    """Gives the converter for each of the classes. One that skl2onnx does not know must be registered meanwhile."""
    from skl2onnx import update_registered_converter
    from skl2onnx.common._registration import get_converter

    def write(scope: Any, operator: Any, container: Any) -> None:
        dtype = next((d for d, kind in _tensor_types().items() if isinstance(operator.inputs[0].type, kind)), None)
        if len(operator.inputs) == 1 and dtype in (FLOAT32, FLOAT64) and _has_usual_outputs(operator):
            _write_member(scope, operator, container, dtype, members)
        elif type(operator.raw_operator) in unknown:
            raise TypeError(f"its {type(operator.raw_operator).__name__} must get one matrix of floats")
        else:
            get_converter(operator.type)(scope, operator, container)

    unknown = kinds - _aliases().keys()
    for kind in unknown:
        alias = f"Onnxloom{kind.__name__}"
        update_registered_converter(kind, alias, _member_shapes, write, options=_MEMBER_OPTIONS, parser=_parse_member)
    try:
        yield dict.fromkeys(kinds, write)
    finally:
        for kind in unknown:
            del _aliases()[kind]


def _has_usual_outputs(operator: Any) -> bool:
    return len(operator.outputs) == 1 + is_classifier(operator.raw_operator)


def _parse_member(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    from skl2onnx._parse import _parse_sklearn_simple_model

    return _parse_sklearn_simple_model(scope, model, inputs)


def _member_shapes(operator: Any) -> None:
    member, floats = operator.raw_operator, type(operator.inputs[0].type)
    if is_classifier(member):
        operator.outputs[0].type = _tensor_types()[plain_classes(member).dtype]([None])
    width = len(member.classes_) if is_classifier(member) else 1 if hasattr(member, "predict") else None
    operator.outputs[-1].type = floats([None, width])


def _write_member(scope: Any, operator: Any, container: Any, dtype: DType, members: list[Member]) -> None:
    estimator = operator.raw_operator

    def add(method: str, output: str) -> None:
        name, number = scope.get_unique_operator_name("member"), len(members)
        members.append(Member(estimator, method, dtype))
        source = operator.inputs[0].full_name
        container.add_node(MEMBER[1], source, output, op_domain=MEMBER[0], op_version=1, name=name, number=number)

    if not is_classifier(estimator):
        add("predict" if hasattr(estimator, "predict") else "transform", operator.outputs[0].full_name)
        return
    is_raw = container.get_options(estimator, {"raw_scores": False}, fail=False)["raw_scores"]
    has_decisions = hasattr(estimator, "decision_function") and (is_raw or not hasattr(estimator, "predict_proba"))
    add("predict", operator.outputs[0].full_name)
    add("decision_function" if has_decisions else "predict_proba", operator.outputs[1].full_name)
