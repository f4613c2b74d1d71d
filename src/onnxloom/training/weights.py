"""Listing a model's weights, and choosing those to train."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from onnxloom.errors import listed, quoted
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.mapped import spooled
from onnxloom.graph.model import Model
from onnxloom.opset.prepare import prepare_model
from onnxloom.training.errors import TrainingError
from onnxloom.training.model.outputs import find_outputs
from onnxloom.training.model.roles import Role, roles_of
from onnxloom.training.model.storage import lift, stored_floats
from onnxloom.values import DType


@dataclass(frozen=True)
class Weight:
    """A float tensor of a model. `place` is "initializer", "Constant" or "attribute"; `role` says what it is for."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    place: str
    role: str
    trained_by_default: bool


def list_weights(model: ModelSource, output_name: str | None = None) -> list[Weight]:
    """Every candidate for training, with the reason why it is or is not trained by default."""
    loaded = load_model(model, mapper=spooled)
    roles = weight_roles(loaded, find_outputs(prepare_model(loaded).graph, output_name).scores)
    return [
        Weight(name, stored.value.shape, stored.value.dtype, stored.place, roles[name].value, roles[name].is_trained)
        for name, stored in stored_floats(loaded).items()
    ]


def weight_roles(model: Model, output: str) -> dict[str, Role]:
    floats = stored_floats(model)
    lifted, homes = lift(model, floats)
    roles = roles_of(lifted.graph, homes, output)
    if not {Role.LITERAL, Role.OTHER}.issuperset(roles.values()):
        return roles
    # A model such as a * x + b has nothing but its single numbers.
    promoted = (name for name, role in roles.items() if role is Role.LITERAL and floats[name].place == "initializer")
    return roles | dict.fromkeys(promoted, Role.WEIGHT)


def choose_weights(roles: dict[str, Role], wanted: str | Iterable[str] | None) -> list[str]:
    """The weights that `wanted` names, in the model's order. An entry is a name or a shell-style pattern."""
    if wanted is None:
        chosen = {name for name, role in roles.items() if role.is_trained}
    else:
        chosen = {
            name for entry in ([wanted] if isinstance(wanted, str) else wanted) for name in _matches(roles, entry)
        }
    if not chosen:
        known = ", ".join(f"{quoted(name)} ({role.value})" for name, role in list(roles.items())[:8])
        hint = f"Choose by name from its floats: {known}." if roles else "It stores no float tensor."
        raise TrainingError(f"There is no weight to train in the model. {hint}")
    return [name for name in roles if name in chosen]


def _matches(roles: dict[str, Role], entry: str) -> list[str]:
    if not isinstance(entry, str):
        raise TrainingError(f"weights_to_train holds names and patterns, not {entry!r:.60}.")
    found = [entry] if entry in roles else [name for name in roles if fnmatchcase(name, entry)]
    if not found:
        usual = [name for name, role in roles.items() if role.is_trained] or list(roles)
        raise TrainingError(f"No weight matches {quoted(entry)}. The model's weights are {listed(usual) or 'none'}.")
    reached = [name for name in found if roles[name] is not Role.UNREACHED]
    if not reached:
        raise TrainingError(f"No gradient of the loss reaches {listed(found)}, so it cannot be trained.")
    # "norm.*" means a layer's scale and bias, and not its running statistics.
    return [name for name in reached if roles[name].is_trained] or reached
