"""Gathers what `onnxloom.score` knows of a model's columns, for a host that has no graph to find it in."""

from onnxloom.errors import FeedError, ModelError, quoted
from onnxloom.executable.layout import Column, Layout, TableInput, TableOutput
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.tables.batches import fixed_rows
from onnxloom.tables.columns.categories import Known, known_categories
from onnxloom.tables.columns.matching import Request, row_shape, width_of
from onnxloom.tables.columns.stored import gap_texts, refused_in, stored_columns
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.writing.labels import class_labels
from onnxloom.values import TensorType, dtype_name


def layout_of(model: Model) -> Layout:
    try:
        infos = Request.of(required_inputs(model), None, None).inputs
        known = known_categories(model.graph, infos)
        inputs = [_input(info, known) for info in infos]
    except (FeedError, ModelError) as error:
        # It can still be run on tensors.
        return Layout(inputs=[], outputs=[], fixed_rows=0, refusal=str(error))
    labels = class_labels(model.graph)
    outputs = [TableOutput(name=name, labels=[*labels.get(name, ())]) for name in model.graph.output_names]
    return Layout(inputs=inputs, outputs=outputs, fixed_rows=fixed_rows(infos) or 0, refusal="")


def _input(info: ValueInfo, known: Known) -> TableInput:
    shape = row_shape(info)
    if not isinstance(info.type, TensorType) or shape.count(None) > 1:
        raise FeedError(f"The input {quoted(info.name)} is of type {info.type}, which records cannot fill.")
    stored, gaps = stored_columns(info), gap_texts(info)
    width = len(stored) or width_of(info) or 0
    is_described = stored or gaps or any(refused_in(info)) or width == 1 or any(name == info.name for name, _ in known)
    columns = [Column() for _ in range(width if is_described else 0)]
    for number, column in enumerate(columns):
        if stored or width == 1:
            column["name"] = stored[number].name if stored else info.name
        if stored and (categories := stored[number].categories) is not None:
            column["categories"] = [item if isinstance(item, str) else float(item) for item in categories]
        elif (info.name, number) in known:
            column["known"] = sorted(known[info.name, number], key=str)
        if stored and stored[number].is_date:
            column["date"] = True
        if number in refused_in(info).gap:
            column["gapless"] = True
        if number in refused_in(info).infinity:
            column["finite"] = True
        if any(gaps[number : number + 1]):
            column["gap"] = gaps[number]
    return TableInput(name=info.name, type=dtype_name(info.type.dtype), row_shape=[*shape], columns=columns)
