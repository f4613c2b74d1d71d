"""From the samples or batches that a fit is given to its data and its holdout."""

from collections.abc import Callable, Mapping, Sequence

from onnxloom.graph.model import Graph, Model
from onnxloom.tables.batches import count_rows
from onnxloom.training.data.batches import Batches
from onnxloom.training.data.dataset import Dataset
from onnxloom.training.data.rows import ColumnNames, Rows, rows_from, rows_in
from onnxloom.training.data.runner import part_for
from onnxloom.training.data.samples import Checked, Samples
from onnxloom.training.data.streaming import Stream
from onnxloom.training.data.tables import TableInputs, TableReader, is_table
from onnxloom.training.data.targets import checked_sample_weight, checked_target
from onnxloom.training.model.decoders import check_no_cache
from onnxloom.training.settings import Settings


class SampleReader:
    """`graph` is that of `model`, prepared. `goal` is the value that the loss reads, and `scores` what predictions do.

    A table feeds `all_inputs`, or `x_inputs` if there is a y.
    """

    def __init__(
        self, model: Model, graph: Graph, goal: str, scores: str, settings: Settings, *, classifier: bool
    ) -> None:
        self._settings, self._classifier = settings, classifier
        inputs = part_for(graph, [goal]).inputs
        self.all_inputs = self.x_inputs = TableInputs(model, inputs, settings.columns)
        # A model's own loss takes y as the input that predictions do without, or its last.
        if settings.own_loss and len(inputs) > 1:
            needed = part_for(graph, [scores]).input_names
            target = next((info for info in inputs if info.name not in needed), inputs[-1])
            self.x_inputs = TableInputs(model, [info for info in inputs if info is not target], settings.columns)

    def reader_for(self, samples: Samples) -> TableReader:
        return (self.all_inputs if samples.y is None else self.x_inputs).reader()

    def datasets(
        self,
        samples: Samples | Batches,
        validation: Samples | Batches | None,
        readers: Mapping[bool, TableReader],
        seed: int,
        warn: Callable[[Warning], None] | None,
    ) -> tuple[Dataset, Dataset | None, ColumnNames]:
        """Those to train on, the holdout, and the names of their columns. Without `warn`, nothing is split off.

        `readers` are by whether y is missing.
        """
        settings, classifier = self._settings, self._classifier
        names: dict[str, Sequence[str]] = {}

        def check(batch: Samples, is_first_pass: bool = True) -> Checked:
            if not is_first_pass:
                # Its notices have been counted.
                return self.checked(batch, self.reader_for(batch))
            checked = self.checked(batch, reader := readers[batch.y is None])
            names.update({**(batch.names or reader.names), **names})
            return checked

        def whole(given: Samples | Batches) -> Dataset:
            if isinstance(given, Batches):
                return Stream(given, check, seed, classifier=classifier).whole()
            return Dataset.in_memory([check(given)], classifier=classifier)

        if validation or not (warn and settings.early_stopping):
            return whole(samples), whole(validation) if validation else None, names
        if isinstance(samples, Batches):
            stream = Stream(samples, check, seed, classifier=classifier)
            return *stream.split(
                settings.validation_fraction, warn if settings.early_stopping == "auto" else None
            ), names
        data, held = self._split(check(samples), seed)
        held_out = Dataset.in_memory([held], classifier=classifier) if held else None
        return Dataset.in_memory([data], classifier=classifier), held_out, names

    def checked(self, samples: Samples, reader: TableReader) -> Checked:
        check_no_cache(samples.x, self.all_inputs.inputs)
        rows = self._own_loss_rows(samples, reader) if self._settings.own_loss else rows_in(reader, samples.x)
        y = None if self._settings.own_loss else checked_target(samples.y, count_rows(rows))
        return Checked(rows, y, checked_sample_weight(samples.weight, count_rows(rows)))

    def _split(self, data: Checked, seed: int) -> tuple[Checked, Checked | None]:
        settings = self._settings
        data = data.labelled() if self._classifier else data
        by_class = self._classifier and data.y is not None and data.y.size == len(data.y)
        if settings.early_stopping == "auto":
            return data.split_if_enough(settings.validation_fraction, seed, by_class=by_class)
        return data.split(settings.validation_fraction, seed)

    def _own_loss_rows(self, samples: Samples, reader: TableReader) -> Rows:
        """y feeds the one input that X does not."""
        inputs = self.all_inputs.inputs
        are_feeds = isinstance(samples.x, Mapping) and not is_table(samples.x, reader.inputs)
        rows = samples.x if are_feeds else rows_in(reader, samples.x)
        missing = [] if samples.y is None else [info.name for info in inputs if info.name not in rows]
        return rows_from(inputs, {**rows, **dict.fromkeys(missing[-1:], samples.y)})
