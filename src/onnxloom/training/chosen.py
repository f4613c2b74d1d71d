"""The weights that a fit trains, and the state that it starts from."""

from dataclasses import replace

from onnxloom.errors import listed
from onnxloom.graph.model import Model
from onnxloom.training.adapted import Adaptation, Trainable
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.state import TrainingState, copies_of
from onnxloom.training.loss.arithmetic import working_dtype
from onnxloom.training.model.modes import running_statistics
from onnxloom.training.model.roles import Role
from onnxloom.training.model.storage import stored_floats
from onnxloom.training.settings import Settings
from onnxloom.training.weights import left_frozen, weight_roles
from onnxloom.values import Tensor


class ChosenWeights:
    """`roles` has the weights to train and the running statistics to learn, in the model's order, as a step takes them.

    `notice` tells of weights that the default leaves out.
    """

    def __init__(
        self, model: Model, goal: str, adaptation: Adaptation, trainable: Trainable, settings: Settings
    ) -> None:
        self._model, self._statistics = model, running_statistics(model, goal)
        roles = weight_roles(model, goal)
        chosen = adaptation.chosen(trainable, roles)
        is_default = settings.weights_to_train is None and not settings.lora_rank
        self.notice = left_frozen(model.graph, roles) if is_default else None
        if chosen.keys() <= set(self._statistics):
            raise TrainingError("Running statistics are learnt while weights are trained. Choose a weight too.")
        chosen |= dict.fromkeys(self._statistics, Role.STATISTIC)
        self.roles = {name: chosen[name] for name in roles if name in chosen}

    def originals(self) -> dict[str, Tensor]:
        stored = stored_floats(self._model)
        values = {name: stored[name].value for name in self.roles}
        return copies_of({name: value.astype(working_dtype(value.dtype), copy=False) for name, value in values.items()})

    def first_state(self, start: TrainingState | None, seed: int, mode: str) -> TrainingState:
        chosen = self.roles
        if start is None:
            return TrainingState(self.originals(), seed)
        if missing := [name for name in self._statistics if name not in start.weights]:
            originals = self.originals()
            start = start.with_more({name: originals[name] for name in missing})
        if start.weights.keys() != chosen.keys():
            raise TrainingError(
                f"The earlier training was of {listed(start.weights)}, and this one is of {listed(chosen)}. "
                "To train other weights, start a new fit on the tuned model."
            )
        curves = {"loss_curve": [*start.loss_curve], "validation_loss_curve": [*start.validation_loss_curve]}
        # Weights that have stayed on a GPU are in order.
        weights = start.weights if [*start.weights] == [*chosen] else {name: start.weights[name] for name in chosen}
        state = replace(start, weights=weights, **curves)  # type: ignore[arg-type]
        if mode == "resume":
            return state
        # New data has its own best loss, and a new fit its own rate.
        rate = state.rate if mode == "partial" else None
        return replace(state, best_loss=None, best_weights={}, best_epoch=None, stale_epochs=0, rate=rate)
