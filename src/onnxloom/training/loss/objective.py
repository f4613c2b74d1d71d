"""The loss of a batch, as a graph of the trained weights and of what the frozen front computes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxloom.errors import quoted
from onnxloom.graph.builder import GraphBuilder, Names, make_node
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import MICROSOFT, Graph, Model, ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.passes.small_weights import with_block_products
from onnxloom.tables.batches import count_rows
from onnxloom.training.data.rows import Rows, spread_rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.samples import Checked
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.arithmetic import OPSETS, Arithmetic, builder_beside, working_dtype
from onnxloom.training.loss.first_token import with_read_token_only
from onnxloom.training.loss.front import behind, per_row_values
from onnxloom.training.loss.gelu import with_whole_gelus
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
from onnxloom.training.loss.sizes import OpenSizes, Signature, are_by_token
from onnxloom.training.loss.trees import Projection
from onnxloom.training.loss.vocabulary import logit_blocks, token_log_loss
from onnxloom.training.model.draws import KEY_TYPE, has_draws, with_fixed_draws, with_keyed_draws
from onnxloom.training.model.frozen import count_frozen
from onnxloom.training.model.heads import check_one_score_a_class, find_class_axis
from onnxloom.training.model.modes import in_inference_mode, with_updates
from onnxloom.training.model.padding import padding_row
from onnxloom.training.model.roles import Role
from onnxloom.training.model.windows import LeastSizes
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor, TensorType

_SAMPLE_ROWS = 8
_MEAN_ROWS = 64


@dataclass(frozen=True)
class Parameter:
    """A trained weight. `info` is its input of the loss graph, and `projections` follow each update, in order.

    A running statistic has no gradient: the forward pass gives its next value. Nor has a `padding_row`.
    """

    info: ValueInfo
    original: Tensor
    is_bias: bool
    is_statistic: bool
    padding_row: int | None
    projections: tuple[Projection, ...]


class Objective:
    """`output` is the scores, or the model's own loss. `data` are some samples.

    `task` is "regress", "classify" or "multilabel". `class_axis` is that of the scores, if each token has a label.

    `constraints` are projections beyond those that the model itself needs, by the name of the weight.
    """

    def __init__(
        self,
        model: Model,
        roles: Mapping[str, Role],
        output: str,
        settings: Settings,
        data: Checked,
        constraints: Mapping[str, Projection],
        *,
        classifier: bool,
    ) -> None:
        self._settings, self._output, rows = settings, output, data.rows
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
                padding_row(graph, home),
                tuple(filter(None, (network.projections.get(home), constraints.get(name)))),
            )
            for name, home in network.homes.items()
        }
        if settings.power and not find_log_means(graph, output, builder):
            self._check_means(probe.run(spread_rows(rows, _MEAN_ROWS))[0])
        self._least_sizes = LeastSizes(network.model.graph)
        homes = set(network.homes.values())
        self.sizes = OpenSizes(network.model.graph, homes, has_fixed_batch=bool(self.fixed_batch))
        self._match_targets(data, scores.shape[1:], classifier=classifier)
        loss = self._loss(graph, Arithmetic(builder, self.dtype), scores)
        cuts = set() if self.fixed_batch else per_row_values(network.model, homes, sample, network.operators)
        statistics = [ValueInfo(updates[home]) for home in network.homes.values() if home in updates]
        # The builder's first nodes make the weights from their inputs.
        whole = Graph(
            (*builder.nodes[: len(homes)], *graph.nodes, *builder.nodes[len(homes) :]),
            (),
            (ValueInfo(loss, TensorType(self.dtype, ())), *statistics),
            {name: t for name, t in {**graph.initializers, **builder.initializers}.items() if name not in homes},
        )
        graph_behind = with_whole_gelus(behind(whole, cuts))
        if settings.device == "cpu":
            # The gradient of such a product unpacks its weights as it goes. Those of a MatMul would be kept as floats.
            graph_behind = with_block_products(graph_behind)
        self._model = replace(
            network.model, graph=graph_behind, opsets={**OPSETS, MICROSOFT: 1, **network.model.opsets}
        )
        # The last input of a step's signature, if the model draws random numbers.
        self.key_inputs = (ValueInfo(Names(graph_behind).fresh("key"), KEY_TYPE),) if has_draws(graph_behind) else ()
        read = self._model.graph.input_names
        self._passed = [name for name in read if name in graph.input_names]
        computed = [name for name in read if name in cuts]
        options = (settings.engine, settings.threads, network.operators)
        self._front = BatchRunner(network.model, computed, *options, shares_weights=True) if computed else None

    def serves(self, rows: Rows) -> bool:
        """Whether its graph fits rows of these shapes."""
        shapes = {name: values.shape[1:] for name, values in rows.items()}
        same_ranks = [*map(len, shapes.values())] == [*map(len, self._row_shapes.values())]
        return same_ranks and (self._has_any_length or shapes == self._row_shapes)

    def check_shapes(self, rows: Rows, y: Tensor | None) -> None:
        if not self.serves(rows):
            shapes = {name: list(values.shape[1:]) for name, values in rows.items()}
            raise TrainingError(
                f"A batch has samples of the shapes {shapes}, unlike the first, and the model's scores for them may "
                "have another shape. Pad all batches to one shape."
            )
        self._least_sizes.check(rows)
        if y is None or (self.task != "classify" and not self.follows):
            return
        wanted = rows[self.follows[0]].shape[1:][self.follows[1]] if self.follows else self._labels
        is_known = self.follows or not self.class_axis or None not in self.sizes.of(self._output)
        if len(y.shape[1:]) != len(wanted) or (is_known and y.shape[1:] != wanted):
            raise TrainingError(f"y has shape {list(y.shape)}, where these samples need {[len(y), *wanted]}.")

    def count_weights(self) -> int:
        """The trained numbers, and those of the large frozen matrices among them."""
        return sum(parameter.original.size for parameter in self.parameters.values()) + count_frozen(self._model.graph)

    def has_convolutions(self) -> bool:
        return any(node.is_op("Conv", "ConvTranspose") for node in self._model.graph.nodes)

    def count_terms(self, examples: Rows) -> int:
        """What the loss of a batch is a mean over: its samples, or its tokens that have a label."""
        return int((examples[self._target] >= 0).sum()) if self.class_axis else count_rows(examples)

    def count_labels(self, examples: Rows, batches: Tensor) -> Tensor:
        """The tokens that have a label, for each row of `batches`, which index `examples`."""
        return (examples[self._target][batches] >= 0).reshape(len(batches), -1).sum(axis=1)

    def count_scores(self, examples: Rows) -> int:
        """Those of one sample."""
        return self.n_columns * (examples[self._target][0].size if self.class_axis else 1)

    def examples(self, rows: Rows, target: Tensor | None, sample_weight: Tensor | None) -> Rows:
        """What the loss graph reads of each sample. This is where the frozen front runs."""
        examples = {name: rows[name] for name in self._passed}
        if self._front:
            examples |= zip(self._front.outputs, self._front.run(rows), strict=True)
        if target is not None:
            examples[self._target] = target.astype(self.dtype)
        if self._is_per_row:
            weights = np.ones((count_rows(rows), 1)) if sample_weight is None else sample_weight
            shape = target.shape if target is not None and self.class_axis else (-1, 1)
            examples[self._sample_weight] = weights.astype(self.dtype).reshape(shape)
        elif sample_weight is not None:
            raise TrainingError(
                f"The loss {quoted(self._output)} is one number a batch, so samples cannot be weighted."
            )
        return examples

    def inference_model(self, signature: Signature) -> Model:
        """Takes the weights, then a batch of examples, and gives the mean loss of the model as it will be served."""
        graph = self._graph_for(signature)
        model = in_inference_mode(replace(self._model, graph=replace(graph, outputs=graph.outputs[:1])))
        return with_fixed_draws(replace(model, graph=prune(model.graph)))

    def training_model(self, signature: Signature) -> Model:
        """Takes the same, and gives the mean loss with its penalties, and then each new running statistic."""
        graph = self._graph_for(signature)
        for key in self.key_inputs:
            graph = with_keyed_draws(graph, key.name)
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
        return with_read_token_only(replace(self._model.graph, inputs=(*weights, *signature)))

    def _penalties(self, calc: Arithmetic) -> Iterator[str]:
        for parameter in (p for p in self.parameters.values() if not (p.is_bias or p.is_statistic)):
            weight = calc("Cast", parameter.info.name, to=code_of(self.dtype))
            if self._settings.penalty:
                yield penalty_of(calc, weight, self._settings)
            if self._settings.anchor:
                yield anchor_of(calc, weight, parameter.original, self._settings)

    def _match_targets(self, data: Checked, scores: tuple[int, ...], *, classifier: bool) -> None:
        """Finds what y is to the scores of a sample, which have this shape."""
        labels = () if data.y is None else data.y.shape[1:]
        known = self.sizes.of(self._output)
        has_many = math.prod(labels) > 1 or (labels == (1,) and are_by_token(known))
        self._rank, self._row_shapes = 1 + len(scores), {name: x.shape[1:] for name, x in data.rows.items()}
        self.class_axis = find_class_axis(self._output, scores, labels, known) if classifier and has_many else None
        self.task = "regress" if not classifier else "multilabel" if has_many and not self.class_axis else "classify"
        if self.class_axis:
            self.n_columns = scores[self.class_axis - 1]
            known = (*known[: self.class_axis - 1], *known[self.class_axis :])
        elif self.task == "classify" and not self._settings.own_loss:
            check_one_score_a_class(self._output, scores)
        self._has_any_length = bool(self.class_axis) or self._settings.own_loss or (bool(known) and None not in known)
        self._has_any_length |= not scores
        self._labels = labels
        # The input and its axes whose sizes y has, if those are open.
        self.follows: tuple[str, slice] | None = None
        if None in known and labels and (self.class_axis or (not classifier and math.prod(labels) == self.n_columns)):
            spans = (slice(start, start + len(labels)) for start in (0, 1))
            places = ((name, span) for span in spans for name in data.rows)
            self.follows = next(((n, span) for n, span in places if self._row_shapes[n][span] == labels), None)
        if self.class_axis or self.follows:
            self._has_any_length = True
            sizes = known if len(known) == len(labels) else (None,) * len(labels)
            self.sizes.add(self._target, sizes)
            self.sizes.add(self._sample_weight, sizes if self.class_axis else ())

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
        if self.class_axis:
            return self._token_loss(graph, calc, scores)
        logits = None if settings.own_loss else self._logits(graph, calc, scores)
        target = self._target
        if self.follows:
            target = calc("Reshape", target, calc("Shape", self._matrix(calc, self._output)))
        if settings.own_loss:
            losses = self._matrix(calc, self._output)
        elif settings.power:
            found = find_log_means(graph, self._output, calc.builder)
            logs = self._matrix(calc, found) if found else log_of_means(calc, self._matrix(calc, self._output))
            losses = deviance(calc, logs, target, settings.power)
        elif logits is None:
            losses = error_loss(calc, self._matrix(calc, self._output), target, settings)
        else:
            indexed = self.n_columns if self.task == "classify" and self.n_columns > 1 else None
            losses = class_loss(calc, logits.name, logits.link, target, indexed, settings)
        return calc("ReduceMean", calc("Mul", losses, self._sample_weight) if self._is_per_row else losses, keepdims=0)

    def _token_loss(self, graph: Graph, calc: Arithmetic, scores: Tensor) -> str:
        """The mean over the tokens that have a label. The others have a target of -1 and a weight of 0."""
        assert self.class_axis
        logits = self._logits(graph, calc, np.moveaxis(scores, self.class_axis, -1).reshape(-1, self.n_columns)[:256])
        assert logits is not None
        indexed = self.n_columns if self.n_columns > 1 else None
        if indexed and logits.link == "softmax" and self._settings.loss == "log_loss":
            may_split = self.raw_scores and self.class_axis == self._rank - 1
            blocks = logit_blocks(calc, graph, self.sizes, self._output, indexed) if may_split else None
            losses = token_log_loss(calc, blocks or [(logits.name, range(indexed))], self._target)
        else:
            column = calc("Concat", calc("Shape", logits.name, end=1), calc.integers([1]), axis=0)
            target = calc("Reshape", self._target, column)
            terms = class_loss(calc, logits.name, logits.link, target, indexed, self._settings)
            losses = calc("ReduceMean", terms, calc.integers([1]))
        weights = calc("Reshape", self._sample_weight, calc("Shape", losses))
        counted = calc("ReduceSum", calc("Min", calc("Add", self._target, 1), 1), keepdims=0)
        return calc("Div", calc("ReduceSum", calc("Mul", losses, weights), keepdims=0), calc("Max", counted, 1))

    def _matrix(self, calc: Arithmetic, value: str) -> str:
        """A row for each sample or, if tokens have labels, for each token."""
        value = calc("Cast", value, to=code_of(self.dtype))
        if self.class_axis and self.class_axis < self._rank - 1:
            others = (axis for axis in range(self._rank) if axis != self.class_axis)
            value = calc("Transpose", value, perm=[*others, self.class_axis])
        elif self.follows and not self.class_axis:
            return calc("Flatten", value)
        return calc("Reshape", value, calc.integers([-1, self.n_columns]))

    def _logits(self, graph: Graph, calc: Arithmetic, scores: Tensor) -> Logits | None:
        """The logits as a matrix, or None if the loss compares the scores themselves."""
        if self.task == "regress" and self._settings.loss != "log_loss":
            return None
        exclusive = self.task == "classify" and self.n_columns > 1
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
