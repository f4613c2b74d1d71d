"""Optimizers' steps. Those of the training preview domain work out their step sizes in float64."""

from collections.abc import Callable, Sequence

from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, where
from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.optimizers import TRAINING


def _each(update: Callable[..., Sequence[Var]], tensors: Sequence[Var], kinds: int) -> Outputs:
    """Inputs and results are both ordered by kind: all the weights, then all the next kind."""
    count, rest = divmod(len(tensors), kinds)
    if rest:
        raise ValueError(f"it needs {kinds} tensors for each weight, and has {len(tensors)}")
    updated = (update(*tensors[index::count]) for index in range(count))
    return [tensor for kind in zip(*updated, strict=True) for tensor in kind]


def _number(x: Var) -> Var:
    return x.reshape().cast("float64")


@composite("Adagrad", domain=TRAINING)
def adagrad(
    rate: Var, turn: Var, *tensors: Var, decay_factor: float, epsilon: float, norm_coefficient: float
) -> Outputs:
    step = _number(rate) / (_number(turn) * decay_factor + 1)

    def update(x: Var, gradient: Var, squares: Var) -> Sequence[Var]:
        gradient = x * norm_coefficient + gradient
        squares = squares + gradient * gradient
        return x - step.cast_like(x) * gradient / (squares.op("Sqrt") + epsilon), squares

    return _each(update, tensors, 3)


@composite("Adam", domain=TRAINING)
def adam(
    rate: Var,
    turn: Var,
    *tensors: Var,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> Outputs:
    t = _number(turn)
    correction = (1 - t.like(beta).op("Pow", t)).op("Sqrt") / (1 - t.like(alpha).op("Pow", t))
    step = _number(rate) * where(t > 0, correction, 1)

    def update(x: Var, gradient: Var, velocity: Var, squares: Var) -> Sequence[Var]:
        gradient = x * norm_coefficient + gradient
        velocity = velocity * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * (1 - beta) * gradient
        moved = x - step.cast_like(x) * velocity / (squares.op("Sqrt") + epsilon)
        return moved * (1 - norm_coefficient_post), velocity, squares

    return _each(update, tensors, 4)


@composite("Momentum", domain=TRAINING)
def momentum(
    rate: Var, turn: Var, *tensors: Var, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Outputs:
    if mode not in ("standard", "nesterov"):
        raise ValueError(f"the mode {mode!r} is unknown")
    step = _number(rate)
    share = where(_number(turn) > 0, step.like(beta), 1)

    def update(x: Var, gradient: Var, velocity: Var) -> Sequence[Var]:
        gradient = x * norm_coefficient + gradient
        velocity = velocity * alpha + share.cast_like(x) * gradient
        return x - step.cast_like(x) * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity

    return _each(update, tensors, 3)


@composite("AdamUpdate", domain=PRIVATE)
def adam_update(
    weight: Var,
    mean: Var,
    square: Var,
    gradient: Var,
    size: Var,
    decays: Var,
    share: Var,
    keep: Var,
    is_sound: Var,
    places: Var | None = None,
) -> Outputs:
    """The estimators' Adam: the new weight and averages, or unless it `is_sound` the old ones.

    `decays` holds beta_1, 1 - beta_1, beta_2, 1 - beta_2 and epsilon. The gradient counts by its `share`, and `keep`
    is what decay leaves of the weight. With `places`, row `i` has the gradient `gradient[places[i]]`, whose row 0 is 0.
    """
    beta_1, rest_1, beta_2, rest_2, epsilon = (decays.take(number) for number in range(5))
    gradient = gradient * share
    if places is not None:
        gradient = gradient.op("Gather", places)
    new_mean = mean * beta_1 + gradient * rest_1
    new_square = square * beta_2 + gradient * gradient * rest_2
    new_weight = weight * keep - new_mean / (new_square.op("Sqrt") + epsilon) * size
    pairs = (new_weight, weight), (new_mean, mean), (new_square, square)
    return [where(is_sound, new, old) for new, old in pairs]
