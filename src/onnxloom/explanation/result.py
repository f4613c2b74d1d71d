"""`Explanation`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from onnxloom.errors import OnnxLoomError
from onnxloom.explanation.columns import Batch
from onnxloom.explanation.page import PAGE_ROWS, Page
from onnxloom.explanation.reasons import reasons_table
from onnxloom.tables.writing.results import check_distinct
from onnxloom.values import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """`values` is [rows, features], or [rows, features, outputs] for several classes or targets.

    `scale` is "log-odds", "log", "log1p", "path-length", "probability" or "output".
    `method` is "tree", "linear", "enumerated" or "sampled", and only
    the last has `standard_errors` other than 0. `output_names` are the classes or targets of the model's `output`.
    """

    values: Tensor
    base_values: Tensor
    feature_names: list[str]
    scale: str
    method: str
    standard_errors: Tensor
    output: str
    output_names: list[int | str]
    _is_classifier: bool = field(kw_only=True)
    _link: str = field(default="", kw_only=True)
    _batch: Batch = field(kw_only=True)

    @property
    def predictions(self) -> Tensor:
        """On the explanation's `scale`."""
        return self.base_values + self.values.sum(axis=1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batch": self._batch.detached(len(self.feature_names))}

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Explanation(values of shape {self.values.shape}, method={self.method!r}, scale={self.scale!r})"

    def reasons(self, top: int = 4, *, direction: str = "both", of: int | str | None = None) -> Any:
        """Each row's `top` largest contributions, with their columns' names and values.

        `direction` "up" or "down" keeps only those that raise or lower the prediction. `of` is one of `output_names`:
        by default a row's likeliest class, or the first target. The table is of the rows' kind, or else Arrow's.
        """
        table, frame, kept = reasons_table(self, top, direction, of), self._batch.frame, self._batch.kept
        if frame is None:
            return table
        check_distinct([frame.names[position] for position in kept], table.column_names)
        return frame.joined(kept, table)

    def to_shap(self) -> Any:
        """A `shap.Explanation`. Its `data` has NaN for text, which its `display_data` holds."""
        try:
            import shap
        except ImportError:
            raise OnnxLoomError("to_shap needs the shap package: pip install shap") from None
        cells = [self._batch.cells(player) for player in range(len(self.feature_names))]
        numbers = [_as_numbers(column) for column in cells]
        data, shown = np.column_stack([np.full(len(self), np.nan) if n is None else n for n in numbers]), None
        if any(column is None for column in numbers):
            shown = data.astype(object)
            for player in (player for player, column in enumerate(numbers) if column is None):
                shown[:, player] = [str(cell) for cell in cells[player].to_pylist()]
        return shap.Explanation(
            self.values,
            self.base_values,
            data,
            shown,
            feature_names=list(self.feature_names),
            output_names=list(map(str, self.output_names)) if self.values.ndim == 3 else None,
        )

    def to_html(self, *, rows: int = PAGE_ROWS, title: str = "Explanation", of: int | str | None = None) -> str:
        """A page that needs no network: what matters overall, and a waterfall for any of the first `rows`.

        It opens on the class or target `of`, as in `reasons`. Rows go by their `keep` columns and a pandas index.
        """
        page, frame = Page(title, rows, of, "to_html(rows={})"), self._batch.frame
        page.add(self, {} if frame is None else frame.ids(self._batch.kept))
        return page.html()


def _as_numbers(cells: pa.Array) -> Tensor | None:
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        return None
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        return None
