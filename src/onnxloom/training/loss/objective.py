"""The loss of a batch, as a graph of the trained weights and of what the frozen front computes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxloom.errors import quoted
from onnxloom.graph.builder import GraphBuilder, make_node
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph, Model, ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.tables.batches import count_rows
from onnxloom.training.data.rows import Rows, spread_rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.arithmetic import OPSETS, Arithmetic, builder_beside, working_dtype
from onnxloom.training.loss.front import behind, per_row_values
from onnxloom.training.loss.logits import Logits, are_probabilities, find_log_means, find_logits
from onnxloom.training.loss.losses import (
    anchor_of,
    class_loss,
    deviance,
    error_loss,
    log_of_means,
    log_of_probabilities,
    penalty_of,
)
from onnxloom.training.loss.network import open_network
from onnxloom.training.loss.sizes import OpenSizes, Signature
from onnxloom.training.loss.trees import Projection
from onnxloom.training.model.heads import check_one_score_a_class
from onnxloom.training.model.modes import in_inference_mode, with_updates
from onnxloom.training.model.roles import Role
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor, TensorType

_SAMPLE_ROWS = 8
_MEAN_ROWS = 64


@dataclass(frozen=True)
class Parameter:
    """A trained weight. `info` is its input of the loss graph, and `projections` follow each update, in order.

    A running statistic has no gradient: the forward pass gives its next value.
    """

    info: ValueInfo
    original: Tensor
    is_bias: bool
    is_statistic: bool
    projections: tuple[Projection, ...]


class Objective:
    """`task` is "regress", "classify" or "multilabel". `output` is the scores, or the model's own loss.

    `constraints` are projections beyond those that the model itself needs, by the name of the weight.
    """

    def __init__(
        self,
        model: Model,
        roles: Mapping[str, Role],
        output: str,
        task: str,
        settings: Settings,
        rows: Rows,
        constraints: Mapping[str, Projection],
    ) -> None:
        self._settings, self._task, self._output = settings, task, output
        probe = BatchRunner(model, [output], "numpy")
        self.fixed_batch = probe.fixed_batch(rows)
        count = self.fixed_batch or min(_SAMPLE_ROWS, max(2, count_rows(rows)))
        sample = spread_rows(rows, count)
        scores = np.asarray(probe.run_once(sample)[0])
        self._is_per_row = scores.shape[:1] == (count,)
        if not (self._is_per_row or (settings.own_loss and scores.size == 1)):
            raise TrainingError(
                f"The value {quoted(output)} has shape {list(scores.shape)} for {count} samples. "
                "It needs a row for each sample, unless it is the loss itself and a single number."
            )
        if task == "classify" and not settings.own_loss:
            check_one_score_a_class(output, scores.shape[1:])
        self.n_columns, self.dtype = scores[0].size if self._is_per_row else 1, working_dtype(scores.dtype)
        self.raw_scores = False
        if settings.loss == "quantile" and np.size(settings.quantile or 0) not in (1, self.n_columns):
            raise TrainingError(
                f"quantile is {settings.quantile}, and the model gives {self.n_columns} values a sample."
            )

        network = open_network(model, roles, output, sample)
        graph, updates = with_updates(network.model.graph)
        builder = builder_beside(graph)
        self._target, self._sample_weight = builder.names.fresh("target"), builder.names.fresh("sample_weight")
        self.parameters = {
            name: Parameter(
                self._weight_input(builder, home, graph.constant(home)),
                graph.constant(home),
                roles[name] is Role.BIAS,
                home in updates,
                tuple(filter(None, (network.projections.get(home), constraints.get(name)))),
            )
            for name, home in network.homes.items()
        }
        if settings.power and not find_log_means(graph, output, builder):
            self._check_means(probe.run(spread_rows(rows, _MEAN_ROWS))[0])
        loss = self._loss(graph, Arithmetic(builder, self.dtype), scores)
        homes = set(network.homes.values())
        self.sizes = OpenSizes(network.model.graph, homes, has_fixed_batch=bool(self.fixed_batch))
        self._row_shapes = [values.shape[1:] for values in rows.values()]
        cuts = set() if self.fixed_batch else per_row_values(network.model, homes, sample, network.operators)
        statistics = [ValueInfo(updates[home]) for home in network.homes.values() if home in updates]
        # The builder's first nodes make the weights from their inputs.
        whole = Graph(
            (*builder.nodes[: len(homes)], *graph.nodes, *builder.nodes[len(homes) :]),
            (),
            (ValueInfo(loss, TensorType(self.dtype, ())), *statistics),
            {name: t for name, t in {**graph.initializers, **builder.initializers}.items() if name not in homes},
        )
        self._model = replace(network.model, graph=behind(whole, cuts), opsets={**OPSETS, **network.model.opsets})
        read = self._model.graph.input_names
        self._passed = [name for name in read if name in graph.input_names]
        computed = [name for name in read if name in cuts]
        options = (settings.engine, settings.threads, network.operators)
        self._front = BatchRunner(network.model, computed, *options) if computed else None

    def serves(self, rows: Rows) -> bool:
        """Whether the scores of these rows have as many columns as those that it was made for."""
        shapes = [values.shape[1:] for values in rows.values()]
        if list(map(len, shapes)) != list(map(len, self._row_shapes)):
            return False
        return shapes == self._row_shapes or self.sizes.is_fixed(self._output, slice(1, None))

    def examples(self, rows: Rows, target: Tensor | None, sample_weight: Tensor | None) -> Rows:
        """What the loss graph reads of each sample. This is where the frozen front runs."""
        examples = {name: rows[name] for name in self._passed}
        if self._front:
            examples |= zip(self._front.outputs, self._front.run(rows), strict=True)
        if target is not None:
            examples[self._target] = target.astype(self.dtype)
        if self._is_per_row:
            weights = np.ones(count_rows(rows)) if sample_weight is None else sample_weight / sample_weight.mean()
            examples[self._sample_weight] = weights.astype(self.dtype)[:, None]
        elif sample_weight is not None:
            raise TrainingError(
                f"The loss {quoted(self._output)} is one number a batch, so samples cannot be weighted."
            )
        return examples

    def inference_model(self, signature: Signature) -> Model:
        """Takes the weights, then a batch of examples, and gives the mean loss of the model as it will be served."""
        graph = self._graph_for(signature)
        model = in_inference_mode(replace(self._model, graph=replace(graph, outputs=graph.outputs[:1])))
        return replace(model, graph=prune(model.graph))

    def training_model(self, signature: Signature) -> Model:
        """Takes the same, and gives the mean loss with its penalties, and then each new running statistic."""
        graph = self._graph_for(signature)
        if self._settings.penalty or self._settings.anchor:
            calc = Arithmetic(builder_beside(graph), self.dtype)
            total = calc("Sum", graph.outputs[0].name, *self._penalties(calc))
            graph = replace(
                graph,
                nodes=(*graph.nodes, *calc.builder.nodes),
                outputs=(replace(graph.outputs[0], name=total), *graph.outputs[1:]),
                initializers={**graph.initializers, **calc.builder.initializers},
            )
        return replace(self._model, graph=prune(graph))

    def _graph_for(self, signature: Signature) -> Graph:
        weights = (parameter.info for parameter in self.parameters.values())
        return replace(self._model.graph, inputs=(*weights, *signature))

    def _penalties(self, calc: Arithmetic) -> Iterator[str]:
        for parameter in (p for p in self.parameters.values() if not (p.is_bias or p.is_statistic)):
            weight = calc("Cast", parameter.info.name, to=code_of(self.dtype))
            if self._settings.penalty:
                yield penalty_of(calc, weight, self._settings)
            if self._settings.anchor:
                yield anchor_of(calc, weight, parameter.original, self._settings)

    def _check_means(self, means: Tensor) -> None:
        if np.mean(means < 0) > 0.5:
            raise TrainingError(
                f"The loss {quoted(self._settings.loss)} takes {quoted(self._output)} as the mean of y, and it is "
                "negative for most samples. If it is the logarithm of the mean, end the model with an Exp node."
            )

    @staticmethod
    def _weight_input(builder: GraphBuilder, home: str, stored: Tensor) -> ValueInfo:
        info = ValueInfo(builder.names.fresh(f"{home}:trained"), TensorType(working_dtype(stored.dtype), stored.shape))
        builder.nodes.append(make_node("Cast", [info.name], [home], OPSETS[""], to=code_of(stored.dtype)))
        return info

    def _loss(self, graph: Graph, calc: Arithmetic, scores: Tensor) -> str:
        settings = self._settings
        logits = None if settings.own_loss else self._logits(graph, calc, scores)
        if settings.own_loss:
            losses = self._matrix(calc, self._output)
        elif settings.power:
            found = find_log_means(graph, self._output, calc.builder)
            logs = self._matrix(calc, found) if found else log_of_means(calc, self._matrix(calc, self._output))
            losses = deviance(calc, logs, self._target, settings.power)
        elif logits is None:
            losses = error_loss(calc, self._matrix(calc, self._output), self._target, settings)
        else:
            indexed = self.n_columns if self._task == "classify" and self.n_columns > 1 else None
            losses = class_loss(calc, logits.name, logits.link, self._target, indexed, settings)
        return calc("ReduceMean", calc("Mul", losses, self._sample_weight) if self._is_per_row else losses, keepdims=0)

    def _matrix(self, calc: Arithmetic, value: str) -> str:
        return calc("Reshape", calc("Cast", value, to=code_of(self.dtype)), calc.integers([-1, self.n_columns]))

    def _logits(self, graph: Graph, calc: Arithmetic, scores: Tensor) -> Logits | None:
        """The logits as a matrix, or None if the loss compares the scores themselves."""
        if self._task == "regress" and self._settings.loss != "log_loss":
            return None
        exclusive = self._task == "classify" and self.n_columns > 1
        found = find_logits(graph, self._output, calc.builder)
        if found and found.link != "sigmoid" and not exclusive:
            raise TrainingError("The model ends in a softmax, so y must hold one class label for each sample.")
        if found:
            return found._replace(name=self._matrix(calc, found.name))
        matrix = self._matrix(calc, self._output)
        if exclusive and are_probabilities(scores):
            return Logits(log_of_probabilities(calc, matrix), "softmax")
        self.raw_scores = True
        return Logits(matrix, "softmax" if exclusive else "sigmoid")
