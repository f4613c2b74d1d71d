"""The loss of a fit that names none: the one that the model's file says, or shows, that it was trained for."""

from dataclasses import replace
from typing import Any

from onnxloom.graph.model import Graph
from onnxloom.training.loss.arithmetic import builder_beside
from onnxloom.training.loss.logits import find_log_means
from onnxloom.training.settings import LOSSES, Settings
from onnxloom.verification.training_record import TrainingRecord

# The setting that is each loss's parameter, and its value where neither the fit nor the file gives one.
_PARAMETERS = {"huber": ("huber_delta", 1.0), "tweedie": ("tweedie_power", 1.5), "quantile": ("quantile", 0.5)}


def has_log_link(graph: Graph, output: str) -> bool:
    """Whether the model ends in Exp, as one of counts or amounts does. Poisson's loss fits the mean of any such."""
    return find_log_means(graph, output, builder_beside(graph)) is not None


def with_recorded_loss(settings: Settings, record: TrainingRecord) -> Settings:
    """`loss` stays None if the recorded one cannot be trained."""
    loss = settings.loss or record.objective or "squared_error"
    if settings.own_loss or loss not in LOSSES:
        return settings
    chosen: dict[str, Any] = {"loss": loss}
    if loss in _PARAMETERS:
        name, usual = _PARAMETERS[loss]
        recorded = record.parameter if record.objective == loss else None
        chosen[name] = next(value for value in (getattr(settings, name), recorded, usual) if value is not None)
    return replace(settings, **chosen)
