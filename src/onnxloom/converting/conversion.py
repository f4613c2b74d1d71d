"""Finds the rule for each step, and names the step that has none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from onnxloom.converting import delegated
from onnxloom.converting.estimator import as_matrix, call, is_classifier, steps_of
from onnxloom.converting.exports import has_converter
from onnxloom.converting.features import Column, Features, columns_of
from onnxloom.converting.ties import Ties
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_users
from onnxloom.converting.writer import INT64, Matrix, Writer
from onnxloom.errors import ModelError

Rule = TypeVar("Rule", bound=Callable[..., Any])
Rules: TypeAlias = dict[tuple[str, str], Callable[..., Any]]

TRANSFORMERS: Rules = {}
INVERSES: Rules = {}
PREDICTORS: Rules = {}


def rule(rules: Rules, *classes: str, library: str = "sklearn") -> Callable[[Rule], Rule]:
    """A rule gets the conversion, the fitted step and its Features, and a predictor's also the method.

    It gives a Matrix, or a transformer's may give columns. For a classifier, `predict` gives the place of the class,
    and a rule returns None to have that be the best score's.
    """

    def register(function: Rule) -> Rule:
        rules.update({(library, name): function for name in classes})
        return function

    return register


def rule_for(rules: Rules, estimator: Any) -> Callable[..., Any] | None:
    """None for a class of the user's that has a converter of its own, whatever it derives from."""
    if is_users(estimator) and has_converter(estimator):
        return None
    keys = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(estimator).__mro__)
    return next((rules[key] for key in keys if key in rules), None)


class Checkpoint(NamedTuple):
    """What a step gives in the graph and in the estimator."""

    step: str
    features: Features


class Conversion:
    """`needs_digits` holds inside a wrapper that would magnify the rounding of its members' scores to float32.

    `lacks` says what the sample would have to hold for the file to be right on other rows too. `ties` has an entry
    for each step that picks neighbours. `inputs` has the places in the table of each input's columns.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer, self.needs_digits = writer, False
        self.checkpoints: list[Checkpoint] = []
        self.lacks: list[str] = []
        self.ties: list[Ties] = []
        self.inputs: dict[str, list[int]] = {}
        self._path: list[str] = []
        self._written: dict[tuple[Any, ...], Any] = {}

    def transformed(self, estimator: Any, x: Features, name: str = "") -> Features:
        for step in steps_of(estimator, name):
            x = self._through(TRANSFORMERS, "transform", step.estimator, x, str(step))
        return x

    def inverted(self, estimator: Any, x: Features) -> Features:
        for step in reversed(steps_of(estimator)):
            x = self._through(INVERSES, "inverse_transform", step.estimator, x, str(step))
        return x

    def before_last(self, estimator: Any, x: Features, name: str = "") -> Features:
        for step in steps_of(estimator, name)[:-1]:
            x = self.transformed(step.estimator, x, step.name)
        return x

    def answer(self, estimator: Any, method: str, x: Features, name: str = "") -> Matrix:
        step, x = steps_of(estimator, name)[-1], self.before_last(estimator, x, name)
        key = (id(step.estimator), method, x, self.needs_digits)
        if key not in self._written:
            with self.within(str(step)):
                write = rule_for(PREDICTORS, step.estimator) or delegated.predicted
                found = write(self, step.estimator, x, method)
                if found is not None and not (method == "predict" and is_classifier(step.estimator)):
                    self._check(Features(columns_of(found), as_matrix(call(step.estimator, method, x.sample))))
            self._written[key] = self._best_class(step.estimator, x, step.name) if found is None else found
        return self._written[key]

    def once(self, key: tuple[Any, ...], write: Callable[[], Matrix]) -> Matrix:
        """For a value that several of a step's methods need."""
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]

    def has_rule(self, estimator: Any) -> bool:
        return rule_for(PREDICTORS if hasattr(estimator, "predict") else TRANSFORMERS, estimator) is not None

    @contextmanager
    def within(self, step: str) -> Iterator[None]:
        self._path.append(step)
        try:
            yield
        except UnreadableError as error:
            raise ModelError(f"Cannot convert {self.place}, because {error}.") from None
        finally:
            self._path.pop()

    @contextmanager
    def with_digits(self, needed: bool = True) -> Iterator[None]:
        before = self.needs_digits
        self.needs_digits |= needed
        yield
        self.needs_digits = before

    @property
    def place(self) -> str:
        return " in ".join(reversed(self._path))

    def _through(self, rules: Rules, method: str, step: Any, x: Features, name: str) -> Features:
        key = (id(step), method, x)
        if key not in self._written:
            with self.within(name):
                if (write := rule_for(rules, step)) is None and rules is INVERSES:
                    raise UnreadableError("its inverse is not known")
                # A step with copy=False writes into its input.
                sample = call(step, method, x.sample.copy() if hasattr(x.sample, "copy") else x.sample)
                found: Any = (write or delegated.transformed)(self, step, x)
                columns: Sequence[Column] = columns_of(found) if isinstance(found, Matrix) else found
                if len(columns) != (width := int(np.prod(np.shape(sample)[1:]))):
                    raise UnreadableError(f"it gives {width} columns where {len(columns)} were expected")
                self._written[key] = self._check(Features(columns, sample))
        return self._written[key]

    def _check(self, features: Features) -> Features:
        self.checkpoints.append(Checkpoint(self.place, features))
        return features

    def _best_class(self, classifier: Any, x: Features, name: str) -> Matrix:
        method = "predict_proba" if hasattr(classifier, "predict_proba") else "decision_function"
        scores = self.answer(classifier, method, x, name)
        if scores.width == as_matrix(call(classifier, "predict", x.sample)).shape[1]:
            # Two classes with one score, or several labels with one each.
            return (scores > (0.5 if method == "predict_proba" else 0)).astype(INT64)
        return scores.argmax()
