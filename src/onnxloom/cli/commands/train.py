"""`onnxloom train`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from onnxloom.cli.data_options import Columns, Decimal, Encoding, Header, Keep, Na, Separator, split_names
from onnxloom.errors import printable, quoted

_DATA = "A .csv, .tsv or .parquet table, or a .npz file with an array for each input and for the target."
_TARGET = "The column to predict. A regressor may have several."
_WEIGHTS = "A name or pattern of the weights to train; repeat for more. By default all that are weights."
_HEAD = "Pool --output-name over its tokens or pixels, and add a new linear layer."
_LORA = "Train low-rank adapters on the matrices of --weights, by default all but the last, and nothing else."
_LOSS = (
    "squared_error, absolute_error, elastic, huber, log_loss, poisson, tweedie, quantile, or a value of the model. "
    "By default the one that the file records, or as the task asks."
)
_ANCHOR = "The strength of a penalty on moving from the original weights."
_MONOTONE = "The forest must rise (COLUMN=1) or fall (COLUMN=-1) with a column; repeat for more. Or: keep, none, auto."
_CLASS_WEIGHT = "The weight of a class in the loss; repeat for more. Or: balanced."
_FRACTION = "The share of DATA that --early-stopping holds out, if there is no --validation."
_RATE = "The rate of the first step. By default it is found by trial, or is 0.001 with --schedule."
_EARLY = "Keep the weights that do best on --validation, or a part of DATA. On by default, from 20 samples up."
_POWER = "From 1 (Poisson) to 2 (gamma). By default as the file records, or 1.5."
_QUANTILE = "For --loss quantile; repeat for each output. By default as the file records, or 0.5."
_TASK = "By default classify, if the model has labels or the target is text, or is integers for several scores."
_PATIENCE = "Stop after this many epochs with no gain above --tol."


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    data: Annotated[str | None, typer.Argument(metavar="DATA", help=_DATA)] = None,
    target: Annotated[list[str] | None, typer.Option(metavar="COLUMN", callback=split_names, help=_TARGET)] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="The tuned ONNX file.")] = None,
    list_only: Annotated[bool, typer.Option("--list-weights", help="Print what could be trained, and stop.")] = False,
    weights: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_WEIGHTS)] = None,
    output_name: Annotated[str | None, typer.Option(metavar="NAME", help="The value to fit to the target.")] = None,
    head: Annotated[Literal["mean", "first"] | None, typer.Option(help=_HEAD)] = None,
    lora_rank: Annotated[int | None, typer.Option(min=1, metavar="N", help=_LORA)] = None,
    lora_alpha: Annotated[float | None, typer.Option(help="Scales the adapters. By default the rank.")] = None,
    sample_weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="The weight of each sample.")] = None,
    task: Annotated[Literal["classify", "regress"] | None, typer.Option(help=_TASK)] = None,
    loss: Annotated[str | None, typer.Option(metavar="NAME", help=_LOSS)] = None,
    tweedie_power: Annotated[float | None, typer.Option(help=_POWER)] = None,
    quantile: Annotated[list[float] | None, typer.Option(metavar="Q", help=_QUANTILE)] = None,
    class_weight: Annotated[list[str] | None, typer.Option(metavar="LABEL=W", help=_CLASS_WEIGHT)] = None,
    monotone: Annotated[list[str] | None, typer.Option(metavar="COLUMN=1", help=_MONOTONE)] = None,
    anchor: Annotated[float, typer.Option(help=_ANCHOR)] = 0.0,
    penalty: Annotated[Literal["l1", "l2", "elasticnet"] | None, typer.Option(help="By default none.")] = None,
    alpha: Annotated[float, typer.Option(help="The strength of the penalty.")] = 1e-4,
    optimizer: Annotated[Literal["sgd", "momentum", "nesterov", "adam", "adamw"], typer.Option()] = "adam",
    learning_rate: Annotated[float | None, typer.Option(help=_RATE)] = None,
    schedule: Annotated[Literal["constant", "invscaling", "optimal", "cosine"] | None, typer.Option()] = None,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N")] = 32,
    epochs: Annotated[int, typer.Option("--epochs", "--max-iter", min=1, metavar="N", help="At most so many.")] = 100,
    tol: Annotated[float, typer.Option(help="The least fall in the loss that counts as a gain.")] = 1e-4,
    patience: Annotated[int, typer.Option(min=1, metavar="N", help=_PATIENCE)] = 10,
    validation: Annotated[str | None, typer.Option(metavar="DATA", help="Samples to measure the loss on.")] = None,
    early_stopping: Annotated[bool | None, typer.Option("--early-stopping/--no-early-stopping", help=_EARLY)] = None,
    validation_fraction: Annotated[float, typer.Option(help=_FRACTION)] = 0.1,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Decides the order of the samples.")] = 0,
    checkpoint: Annotated[Path | None, typer.Option(metavar="FILE", help="Written after each epoch.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from --checkpoint.")] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
    engine: Annotated[Literal["compiled", "numpy"], typer.Option(help="How the model runs.")] = "compiled",
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, every core.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="A .png, .svg or .pdf plot of the loss.")] = None,
    keep: Keep = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    separator: Separator = None,
    decimal: Decimal = None,
    na: Na = None,
    header: Header = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Fine-tune a model's weights on labelled data, and write the same graph with the new weights.

    A tenth of the samples is held out. The weights that do best on it are kept, even if they are the original ones.

    Ctrl-C stops early and still writes the model.

    \b
    Examples:
      onnxloom train model.onnx data.csv --target species --keep id -o tuned.onnx
      onnxloom train model.onnx --list-weights
      onnxloom train model.onnx data.npz --target y --weights 'head.*' -o tuned.onnx
      onnxloom train forest.onnx claims.csv --target n --loss poisson --anchor 0.1 --monotone age=-1 -o tuned.onnx
    """
    if list_only:
        return _print_weights(model, output_name, as_json)
    if data is None or output is None or not (target or loss):
        raise typer.BadParameter("Training needs DATA, --target and -o.")
    if resume and checkpoint is None:
        raise typer.BadParameter("--resume needs --checkpoint.")
    from onnxloom.training.data.files import DataColumns
    from onnxloom.training.job import Job

    rate = {}
    if learning_rate is not None or schedule:
        rate = {
            "learning_rate": schedule or "constant",
            "learning_rate_init": 1e-3 if learning_rate is None else learning_rate,
        }
    directions = _pairs("--monotone", monotone, "keep", "none", "auto") or "auto"
    settings = {
        "weights_to_train": weights,
        "output_name": output_name,
        "head": head,
        "lora_rank": lora_rank,
        "lora_alpha": lora_alpha,
        "tweedie_power": tweedie_power,
        "quantile": (quantile[0] if len(quantile) == 1 else tuple(quantile)) if quantile else None,
        "class_weight": _pairs("--class-weight", class_weight, "balanced"),
        "monotone": None if directions == "none" else directions,
        "anchor": anchor,
        "penalty": penalty,
        "alpha": alpha,
        "optimizer": optimizer,
        **rate,
        "batch_size": batch_size,
        "max_iter": epochs,
        "tol": tol,
        "n_iter_no_change": patience,
        "early_stopping": "auto" if early_stopping is None else early_stopping,
        "validation_fraction": validation_fraction,
        "checkpoint": checkpoint,
        "device": device,
        "engine": engine,
        "threads": threads,
        "verbose": int(not quiet),
    }
    reading = {"encoding": encoding, "separator": separator, "decimal": decimal, "header": header, "na": na}
    data_columns = DataColumns(target or (), sample_weight, {"keep": keep, "columns": columns, **reading})
    job = Job(model, data, validation, data_columns, output, plot)
    report = job.run(task, loss, settings, seed=seed, resume=resume, warn=_warn)
    print(json.dumps(report, indent=2) if as_json else _summary(report), file=sys.stdout if as_json else sys.stderr)
    if report["stop_reason"] == "interrupted":
        raise KeyboardInterrupt


def _pairs(option: str, entries: list[str] | None, *words: str) -> str | dict[str, float] | None:
    if not entries:
        return None
    if len(entries) == 1 and entries[0] in words:
        return entries[0]
    found: dict[str, float] = {}
    for entry in entries:
        name, equals, text = entry.rpartition("=")
        try:
            number = float(text if equals else "")
        except ValueError:
            alone = " or ".join(words)
            raise typer.BadParameter(f"{option} takes NAME=NUMBER, or {alone} alone, not {quoted(entry)}.") from None
        if name in found:
            raise typer.BadParameter(f"{option} names {quoted(name)} twice.")
        found[name] = number
    return found


def _warn(message: str) -> None:
    print(f"onnxloom: warning: {printable(message)}", file=sys.stderr)


def _summary(report: dict[str, Any]) -> str:
    curve, sizes = report["loss_curve"], report["weights"]
    losses = f" The training loss went from {curve[0]:.5g} to {curve[-1]:.5g}." if curve else ""
    best = report["best_epoch"]
    kept = "" if best is None else f" Kept the weights of epoch {best}." if best else " Kept the original weights."
    return (
        f"Trained {len(sizes)} weights ({sum(sizes.values()):,} numbers) for {len(curve)} epochs "
        f"({report['stop_reason']}).{losses}{kept}\n{_holdout(report['holdout'])}\nWrote {printable(report['output'])}."
    )


def _holdout(figures: dict[str, Any] | None) -> str:
    if figures is None:
        return "Nothing was measured on held-out samples, so whether the model got better is not known."
    changes = [
        f"{name} went from {figures[f'{key}_before']:.5g} to {figures[f'{key}_after']:.5g}"
        for key, name in (("loss", "the loss"), ("score", "R2" if figures["metric"] == "r2" else "accuracy"))
        if None not in (figures[f"{key}_before"], figures[f"{key}_after"])
    ]
    return f"On {figures['samples']:,} held-out samples, {' and '.join(changes)}."


def _print_weights(model: Path, output_name: str | None, as_json: bool) -> None:
    from onnxloom.training.weights import list_weights

    found = list_weights(model, output_name)
    if as_json:
        print(json.dumps([vars(weight) | {"dtype": weight.dtype.name} for weight in found], indent=2))
        return
    rows = [("name", "type", "stored as", "trained", "role")] + [
        (
            printable(f"{w.name} ({w.alias})" if w.alias else w.name),
            f"{w.dtype.name}{list(w.shape)}",
            w.place,
            "yes" if w.trained_by_default else "no",
            w.role,
        )
        for w in found
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
