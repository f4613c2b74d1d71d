"""`onnxloom convert`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxloom.cli.data_options import Columns, Decimal, Encoding, Header, Keep, Na, Separator
from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import NewModelPath, write_model

_MODEL = "A .joblib or .pkl file, or the model file of LightGBM, XGBoost or CatBoost."
_DATA = "The rows that it was fitted on, or others like them: a .csv, .tsv, .parquet or .npy file."
_TIES = "Accept another choice than scikit-learn's among neighbours that are equally near."


def command(
    model: Annotated[Path, typer.Argument(metavar="ESTIMATOR", help=_MODEL)],
    data: Annotated[str, typer.Argument(metavar="DATA", help=_DATA)],
    output: NewModelPath,
    keep: Keep = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    na: Na = None,
    atol: Annotated[float | None, typer.Option(min=0, metavar="X", help="How far a score may be off.")] = None,
    rtol: Annotated[float | None, typer.Option(min=0, metavar="X", help="The same, as a share of it.")] = None,
    allow_ties: Annotated[bool, typer.Option("--allow-ties", help=_TIES)] = False,
) -> None:
    """Convert a fitted estimator to ONNX, and verify the file on a table.

    Loading a pickle runs code from it, so convert only files that you trust. If the file would differ from the
    estimator, nothing is written.

    \b
    Examples:
      onnxloom convert model.joblib rows.csv -o model.onnx
      onnxloom convert booster.txt rows.parquet --keep id,target -o model.onnx
    """
    check_outputs(output)
    from onnxloom.converting.loading import load_estimator
    from onnxloom.converting.reading import read_table
    from onnxloom.graph.load import load_model
    from onnxloom.verification.convert import convert

    estimator = load_estimator(model)
    options = {"encoding": encoding, "separator": separator, "decimal": decimal, "header": header, "na": na}
    table = read_table(estimator, data, keep, columns, **options)
    write_model(output, load_model(convert(estimator, table, atol=atol, rtol=rtol, allow_ties=allow_ties)))
