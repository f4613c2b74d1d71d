"""Listing a model's weights, and choosing those to train."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from onnxloom.errors import listed, quoted
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.mapped import spooled
from onnxloom.graph.model import Graph, Model
from onnxloom.opset.prepare import prepare_model
from onnxloom.training.errors import TrainingError
from onnxloom.training.model.merged import separated
from onnxloom.training.model.naming import layer_names, parameters_and_buffers
from onnxloom.training.model.outputs import find_outputs
from onnxloom.training.model.quantized import quantized_weights
from onnxloom.training.model.roles import Role, roles_of
from onnxloom.training.model.storage import lift, stored_floats
from onnxloom.training.model.ties import find_ties, with_ties
from onnxloom.values import DType


@dataclass(frozen=True)
class Weight:
    """A float tensor of a model, or a quantized matrix.

    `place` is "initializer", "Constant" or "attribute", and `role` says what it is for. `alias` is another name that
    chooses it: that of its layer, or of its tied copy.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType
    place: str
    role: str
    trained_by_default: bool
    alias: str | None = None


def list_weights(model: ModelSource, output_name: str | None = None) -> list[Weight]:
    """Every candidate for training, with the reason why it is or is not trained by default."""
    loaded = separated(load_model(model, mapper=spooled))
    ties = find_ties(loaded.graph)
    aliases = weight_aliases(loaded.graph, ties)
    loaded = with_ties(loaded, ties)
    roles = weight_roles(loaded, find_outputs(prepare_model(loaded).graph, output_name).scores)
    floats = (
        Weight(
            name, s.value.shape, s.value.dtype, s.place, roles[name].value, roles[name].is_trained, aliases.get(name)
        )
        for name, s in stored_floats(loaded).items()
    )
    integers = (
        Weight(name, value.shape, value.dtype, "initializer", "quantized", False, aliases.get(name))
        for name, value in quantized_weights(loaded.graph).items()
    )
    return [*floats, *integers]


def weight_aliases(graph: Graph, ties: Mapping[str, str]) -> dict[str, str]:
    names = layer_names(graph)
    return names | {table: names.get(copy, copy) for copy, table in ties.items()}


def left_frozen(graph: Graph, roles: Mapping[str, Role]) -> Warning | None:
    """For a fit that trains the default weights of a quantized model."""
    blocked = [name for name, role in roles.items() if role is Role.BLOCKED]
    if not (matrices := quantized_weights(graph)):
        return None
    ahead = f", nor are {len(blocked):,} floats ahead of quantized operators that have no gradient" if blocked else ""
    return UserWarning(
        f"The model's {len(matrices):,} quantized matrices are not trained{ahead}. lora_rank (--lora-rank) trains "
        "adapters beside them, and list_weights (--list-weights) tells what is trained."
    )


def weight_roles(model: Model, output: str) -> dict[str, Role]:
    floats = stored_floats(model)
    lifted, homes = lift(model, floats)
    roles = _as_declared(model.graph, roles_of(lifted.graph, homes, output))
    if not {Role.LITERAL, Role.OTHER}.issuperset(roles.values()):
        return roles
    # A model such as a * x + b has nothing but its single numbers.
    promoted = (name for name, role in roles.items() if role is Role.LITERAL and floats[name].place == "initializer")
    return roles | dict.fromkeys(promoted, Role.WEIGHT)


def _as_declared(graph: Graph, roles: dict[str, Role]) -> dict[str, Role]:
    """By its use, a learned temperature looks like a literal, and a fixed random projection like a weight."""
    parameters, buffers = parameters_and_buffers(graph)
    left_out = {name for name in parameters & roles.keys() if roles[name] in (Role.LITERAL, Role.OTHER)}
    roles = roles | {name: Role.WEIGHT for name in left_out if graph.constant(name).size == 1}
    trained = {name for name, role in roles.items() if role.is_trained}
    # A model that was ported to PyTorch only for the export may keep all its weights in buffers.
    return roles if trained <= buffers else roles | dict.fromkeys(trained & buffers, Role.OTHER)


def choose_weights(roles: dict[str, Role], wanted: str | Iterable[str] | None, aliases: Mapping[str, str]) -> list[str]:
    """The weights that `wanted` names, in the model's order. An entry is a name or a shell-style pattern."""
    if wanted is None:
        chosen = {name for name, role in roles.items() if role.is_trained}
    else:
        chosen = {
            name
            for entry in ([wanted] if isinstance(wanted, str) else wanted)
            for name in _matches(roles, entry, aliases)
        }
    if not chosen:
        known = ", ".join(f"{quoted(name)} ({role.value})" for name, role in list(roles.items())[:8])
        hint = f"Choose by name from its floats: {known}." if roles else "It stores no float tensor."
        raise TrainingError(f"There is no weight to train in the model. {hint}")
    return [name for name in roles if name in chosen]


def matching(names: Collection[str], entry: str, aliases: Mapping[str, str], usual: Collection[str] = ()) -> list[str]:
    """Those that `entry` names or matches, by their own name or their alias. An error lists the `usual` ones."""
    if not isinstance(entry, str):
        raise TrainingError(f"weights_to_train holds names and patterns, not {entry!r:.60}.")
    if entry in names:
        return [entry]
    found = [name for name in names if any(fnmatchcase(known, entry) for known in (name, aliases.get(name, name)))]
    if not found:
        shown = listed(aliases.get(name, name) for name in usual or names)
        raise TrainingError(f"No weight matches {quoted(entry)}. The model's weights are {shown or 'none'}.")
    return found


def _matches(roles: dict[str, Role], entry: str, aliases: Mapping[str, str]) -> list[str]:
    found = matching(roles, entry, aliases, [name for name, role in roles.items() if role.is_trained])
    reached = [name for name in found if roles[name].has_gradient]
    if not reached:
        why = "" if roles[found[0]] is Role.UNREACHED else f" Its role is: {roles[found[0]].value}."
        raise TrainingError(f"No gradient of the loss reaches {listed(found)}, so it cannot be trained.{why}")
    # "norm.*" means a layer's scale and bias, and not its running statistics.
    return [name for name in reached if roles[name].is_trained] or reached
