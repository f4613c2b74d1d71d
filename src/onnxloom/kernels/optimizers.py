"""The optimizer steps of the training preview domain."""

import math
from collections.abc import Callable, Sequence

from onnxloom.kernels.operands import chosen
from onnxloom.kernels.registry import kernel
from onnxloom.values import Tensor, single

TRAINING = "ai.onnx.preview.training"


def _each(update: Callable[..., tuple[Tensor, ...]], tensors: Sequence[Tensor], kinds: int) -> tuple[Tensor, ...]:
    """Updates every weight. Inputs and results are both ordered by kind: all the weights, then all the next kind."""
    count, rest = divmod(len(tensors), kinds)
    if rest:
        raise ValueError(f"it needs {kinds} tensors for each weight, and has {len(tensors)}")
    updated = (update(*tensors[index::count]) for index in range(count))
    return tuple(tensor for kind in zip(*updated, strict=True) for tensor in kind)


@kernel("Adagrad", domain=TRAINING)
def adagrad(
    rate: Tensor, turn: Tensor, *tensors: Tensor, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Tensor, ...]:
    step = single(rate, "learning rate") / (1 + single(turn, "update count") * decay_factor)

    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - step * gradient / (squares**0.5 + epsilon), squares

    return _each(update, tensors, 3)


@kernel("Adam", domain=TRAINING)
def adam(
    rate: Tensor,
    turn: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Tensor, ...]:
    t = single(turn, "update count")
    step = single(rate, "learning rate") * (math.sqrt(1 - beta**t) / (1 - alpha**t) if t > 0 else 1)

    def update(x: Tensor, gradient: Tensor, velocity: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - step * velocity / (squares**0.5 + epsilon)), velocity, squares

    return _each(update, tensors, 4)


@kernel("Momentum", domain=TRAINING)
def momentum(
    rate: Tensor, turn: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Tensor, ...]:
    looks_ahead = chosen({"standard": False, "nesterov": True}, mode, "mode")
    step, share = single(rate, "learning rate"), beta if single(turn, "update count") > 0 else 1

    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + share * gradient
        return x - step * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _each(update, tensors, 3)
