"""Every rule has a case, and every operator that takes floats has a gradient or a reason for none."""

from onnx import defs

from onnxloom.gradients.paths import carriers
from onnxloom.gradients.registry import rules
from onnxloom.graph.builder import make_node
from onnxloom.opset.contrib import CONTRIB
from onnxloom.opset.schemas import newest_opsets
from support.gradient_table import CASES

NO_GRADIENT = {}


def _operators_with_cases():
    return {(node.domain, node.op_type) for case in CASES for node in case.nodes()}


def _float_operators():
    """Those that can turn floats into something else than a decision."""
    for schema in defs.get_all_schemas():
        node = make_node(schema.name, ["x"], ["y"], newest_opsets()[schema.domain], schema.domain)
        if carriers(node) and any("float" in name for formal in schema.inputs for name in formal.types):
            yield schema.domain, schema.name
    yield from CONTRIB


def test_every_rule_has_a_case():
    assert {(domain, op_type) for domain, op_type, _ in rules} - _operators_with_cases() == set()


def test_the_operators_without_a_gradient_are_listed_with_their_reasons():
    without = {op_type for _, op_type in set(_float_operators()) - _operators_with_cases()}
    assert sorted(without) == sorted(name for names in NO_GRADIENT.values() for name in names.split())
