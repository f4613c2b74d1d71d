"""Mends what can be mended, checks the result, and says what is left."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import onnx

from onnxloom.converting.estimator import Step, parts_within
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.graph.model import ML
from onnxloom.graph.save import to_proto
from onnxloom.reports import counted
from onnxloom.tables.columns.stored import store_columns
from onnxloom.verification.causes import find_causes
from onnxloom.verification.mending.forests import ForestMender
from onnxloom.verification.mending.signs import with_svm_signs_turned
from onnxloom.verification.objectives import record_of
from onnxloom.verification.training_record import store_record
from onnxloom.verification.trial import Trial


def repair(trial: Trial) -> onnx.ModelProto:
    proto, notes = to_proto(trial.export.model), []
    if columns := trial.data.stored(trial.export.inputs):
        store_columns(proto, columns)
    store_record(proto, record_of(trial.steps[-1].estimator))
    _empty_text_is_missing(proto, trial.steps)
    best = replace(trial, export=trial.export.altered(proto))
    try:
        if not trial.breakage and (mended := ForestMender(best).mended()) is not None:
            after = replace(trial, export=trial.export.altered(mended))
            if len(after.differing) > len(best.differing):
                raise UnreadableError(f"{counted(len(after.differing), 'row')} would then differ")
            proto, best = mended, after
    except UnreadableError as error:
        notes.append(f"The trees of {trial.steps[-1]} were not rewritten, because {error}.")
    if len(best.differing) and not trial.breakage and (turned := with_svm_signs_turned(best.export.model)) is not None:
        after = replace(trial, export=trial.export.altered(turned))
        if len(after.differing) < len(best.differing):
            proto, best = turned, after
    if causes := find_causes(best):
        found = "; ".join(f"{len(cause.rows):,} at {cause.step} ({cause.kind})" for cause in causes)
        notes.insert(
            0, f"repair() could not mend {len(best.differing):,} of {counted(len(best.data), 'row')}: {found}."
        )
    if notes:
        warnings.warn(" ".join(notes), stacklevel=3)
    return proto


def _empty_text_is_missing(proto: onnx.ModelProto, steps: Sequence[Step]) -> None:
    """An encoder's category for missing text is exported as the word "nan" or "None", which no gap is fed as."""
    parts = (part for step in steps for part in parts_within(step.estimator))
    renamed = {}
    for known in (known.tolist() for part in parts for known in getattr(part, "categories_", ())):
        if "" not in known:
            spelled = ["" if value is None or value != value else str(value) for value in known]
            renamed[tuple(str(value).encode() for value in known)] = [text.encode() for text in spelled]
    for attribute in (a for node in proto.graph.node if node.domain == ML for a in node.attribute):
        mended = renamed.get(tuple(attribute.strings)) if attribute.name in ("cats_strings", "keys_strings") else None
        if mended and mended.count(b"") == 1:
            attribute.strings[:] = mended
