"""Classes of the user's, with converters that are registered with skl2onnx."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from skl2onnx import get_model_alias, update_registered_converter
from skl2onnx._supported_operators import sklearn_operator_name_map
from skl2onnx.algebra import onnx_ops as ops
from skl2onnx.algebra.onnx_operator import OnnxSubEstimator
from skl2onnx.common.data_types import Int64TensorType, guess_numpy_type
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import StackingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from xgboost import XGBRegressor

from support.converting import KNOWN, NUMBERS, UNSEEN, WORDS, assert_faithful

LIGHT = {"n_estimators": 4, "verbose": -1, "n_jobs": 1}


def check(estimator, columns, target):
    return assert_faithful(estimator.fit(KNOWN[columns], KNOWN[target]), KNOWN[columns], UNSEEN[columns])


def like_input(operator):
    for output in operator.outputs:
        output.type = operator.inputs[0].type


class Stateless(TransformerMixin, BaseEstimator):
    def fit(self, x, y=None):
        self.n_features_in_ = x.shape[1]
        return self


class NegatedScaler(pre.StandardScaler):
    def transform(self, x):
        return -np.asarray(x)


def write_negated(scope, operator, container):
    container.add_node("Neg", operator.inputs[0].full_name, operator.outputs[0].full_name)


def test_a_converter_comes_before_the_rule_of_a_base_class():
    update_registered_converter(NegatedScaler, "NegatedScaler", like_input, write_negated)
    front = make_column_transformer((make_pipeline(SimpleImputer(), NegatedScaler()), NUMBERS))
    check(
        TransformedTargetRegressor(make_pipeline(front, Ridge()), func=np.log, inverse_func=np.exp), NUMBERS, "amount"
    )


class Renamed(LogisticRegression):
    pass


def test_a_subclass_with_no_converter_has_that_of_its_base():
    check(make_pipeline(SimpleImputer(), Renamed(solver="newton-cg")), NUMBERS, "grade")


class PlanAndMiles(Stateless):
    def transform(self, table):
        return np.column_stack([(table["plan"].to_numpy() == "basic") * 1.0, -table["miles"].to_numpy()])


def test_a_parser_with_an_input_for_each_column_and_two_outputs():
    def parse(scope, model, inputs, custom_parsers=None):
        operator = scope.declare_local_operator(get_model_alias(type(model)), model)
        operator.inputs = inputs
        for name in ("is_basic", "negated"):
            operator.outputs.append(scope.declare_local_variable(name, inputs[1].type))
        return operator.outputs

    def write(scope, operator, container):
        inputs, version = {variable.raw_name: variable for variable in operator.inputs}, container.target_opset
        is_basic = ops.OnnxEqual(inputs["plan"], np.array(["basic"]), op_version=version)
        cast = ops.OnnxCastLike(is_basic, inputs["miles"], op_version=version, output_names=operator.outputs[:1])
        cast.add_to(scope, container)
        container.add_node("Neg", inputs["miles"].full_name, operator.outputs[1].full_name)

    update_registered_converter(PlanAndMiles, "PlanAndMiles", lambda operator: None, write, parser=parse)
    check(
        make_pipeline(make_column_transformer((PlanAndMiles(), ["plan", "miles"])), Ridge()), NUMBERS + WORDS, "amount"
    )


class Crossed(Stateless):
    def transform(self, table):
        return (table.fillna("").to_numpy(object)[:, :1] + "!").astype(object)


def test_text_in_and_text_out():
    def write(scope, operator, container):
        marked = ops.OnnxStringConcat(operator.inputs[0], np.array(["!"]), op_version=21, output_names=operator.outputs)
        marked.add_to(scope, container)

    update_registered_converter(Crossed, "Crossed", like_input, write)
    check(make_pipeline(Crossed(), pre.OneHotEncoder(handle_unknown="ignore"), Ridge()), ["town"], "amount")


class Cautious(ClassifierMixin, BaseEstimator):
    """It holds another classifier, and its label is not the likelier class."""

    def __init__(self, estimator):
        self.estimator = estimator

    def fit(self, x, y):
        self.model_ = clone(self.estimator).fit(x, y)
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, x):
        return self.model_.predict_proba(x)

    def predict(self, x):
        return self.classes_[(self.predict_proba(x)[:, 1] > 0.6) * 1]


def cautious_shapes(operator):
    operator.outputs[0].type = Int64TensorType([None])
    operator.outputs[1].type = type(operator.inputs[0].type)([None, 2])


def write_cautious(scope, operator, container):
    step, version = operator.raw_operator, container.target_opset
    dtype = guess_numpy_type(operator.inputs[0].type)
    threshold = np.array([container.get_options(step, {"threshold": 0.6})["threshold"]], dtype)
    shares = OnnxSubEstimator(step.model_, operator.inputs[0], op_version=version)[1]
    second = ops.OnnxGather(shares, np.array(1), axis=1, op_version=version)
    above = ops.OnnxGreater(second, threshold, op_version=version)
    ops.OnnxCast(above, to=7, op_version=version, output_names=operator.outputs[:1]).add_to(scope, container)
    ops.OnnxIdentity(shares, op_version=version, output_names=operator.outputs[1:]).add_to(scope, container)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda own: own,
        lambda own: CalibratedClassifierCV(own, cv=2),
        lambda own: StackingClassifier([("own", own)], cv=2),
    ],
)
def test_a_classifier_with_options_that_holds_a_booster(wrap):
    options = {"zipmap": [True, False], "nocl": [True, False], "threshold": None}
    update_registered_converter(Cautious, "Cautious", cautious_shapes, write_cautious, options=options)
    check(make_pipeline(pre.RobustScaler(), wrap(Cautious(LGBMClassifier(**LIGHT)))), NUMBERS, "late")


class Doubled(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        self.model_ = make_pipeline(SimpleImputer(), pre.StandardScaler(), XGBRegressor(n_estimators=4, n_jobs=1))
        self.model_.fit(x, y)
        return self

    def predict(self, x):
        return self.model_.predict(x) * 2


def test_a_pipeline_inside_is_written_by_our_rules_and_skl2onnx_is_left_as_it_was():
    def shapes(operator):
        operator.outputs[0].type = type(operator.inputs[0].type)([None, 1])

    def write(scope, operator, container):
        inner = OnnxSubEstimator(operator.raw_operator.model_, operator.inputs[0], op_version=21)
        ops.OnnxAdd(inner, inner, op_version=21, output_names=operator.outputs).add_to(scope, container)

    update_registered_converter(Doubled, "Doubled", shapes, write)
    known = dict(sklearn_operator_name_map)
    check(Doubled(), NUMBERS, "amount")
    assert sklearn_operator_name_map == known
