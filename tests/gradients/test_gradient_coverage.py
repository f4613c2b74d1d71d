"""Every rule has a case, and every operator that takes floats has a gradient or a reason for none."""

from onnx import defs

from onnxloom.gradients.paths import carriers
from onnxloom.gradients.registry import rules
from onnxloom.graph.builder import make_node
from onnxloom.opset.contrib import CONTRIB
from onnxloom.opset.schemas import newest_opsets
from support.gradient_table import CASES

NO_GRADIENT = {
    "It is a step function, whose gradient passes straight through.": "QuantizeLinear DynamicQuantizeLinear",
    "It multiplies rounded integers, and rounds the result.": """QLinearConv
        QLinearMatMul DynamicQuantizeMatMul MatMulIntegerToFloat DynamicQuantizeLSTM QAttention QGemm QLinearAdd
        QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearReduceMean
        QLinearSigmoid QLinearSoftmax QLinearWhere NhwcMaxPool""",
    "Its data is quantized, and no rule is written for its scale.": """DequantizeLinear GatherBlockQuantized
        QEmbedLayerNormalization""",
    "It is a step function of its input.": "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor",
    "It draws discrete samples.": "Bernoulli Multinomial",
    "It reads bits, text or settings, not magnitudes.": "BitCast Tokenizer MurmurHash3 MelWeightMatrix",
    "A small change can merge or part its results.": "Unique",
    "Maps and optionals have no gradient.": "CastMap DictVectorizer ZipMap Optional OptionalGetElement",
    "It is a step of training, not of a model.": "Adagrad Adam Momentum",
    "It is replaced by standard nodes before the sweep.": "Gradient",
    "It is private, so a standard model cannot hold it.": """AdamUpdate ConvFilterGradient ConvInputGradient
        ForestShapley GroupedProduct GroupQueryAttention LinearRecurrence MaskedAttention MaskedSoftmax MatMulWithin
        MaxPoolGradient PairwiseCoupling Prefix Probit RunSeed TokenNumbers TrainedConv""",
    "It is differentiable, but no rule is written.": "DeformConv MaxRoiPool RoiAlign",
}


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
