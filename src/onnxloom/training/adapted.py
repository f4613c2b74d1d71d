"""The way from the given file to the model that is trained, and back: a new head, adapters, ties and an empty cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from onnxloom.errors import quoted
from onnxloom.graph.model import Model
from onnxloom.opset.prepare import prepare_model
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.probe import head_link
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.model.decoders import with_empty_cache
from onnxloom.training.model.flow import upstream
from onnxloom.training.model.lora import Linear, first_adapters, linear_layers, merged_matrix, with_adapters
from onnxloom.training.model.merged import separated
from onnxloom.training.model.naming import layer_names
from onnxloom.training.model.new_head import Encoder, Head
from onnxloom.training.model.original import Original
from onnxloom.training.model.outputs import find_outputs
from onnxloom.training.model.roles import Role
from onnxloom.training.model.ties import find_ties, with_copies, with_ties
from onnxloom.training.settings import Settings
from onnxloom.training.weights import choose_weights, matching, weight_aliases
from onnxloom.values import Tensor


@dataclass(frozen=True)
class Trainable:
    """`adapters` are the layers that have them, and `aliases` other names for weights.

    `earlier` are the weights of a run that began in format 1 or 2, when the default chose others.
    """

    model: Model
    adapters: list[Linear]
    aliases: dict[str, str]
    earlier: tuple[str, ...] = ()


class Adaptation:
    def __init__(self, original: Original, settings: Settings, *, classifier: bool) -> None:
        self._original, self._settings, self._classifier = original, settings, classifier
        # Adapters leave the model's own weights as they are.
        self._separated = original if settings.lora_rank else _separated(original)
        self.encoder = Encoder(self._separated.model, settings.output_name, settings.head) if settings.head else None
        self.lora_scale = (
            (settings.lora_alpha or settings.lora_rank) / settings.lora_rank if settings.lora_rank else None
        )

    def before_fit(self) -> Trainable:
        """Its inputs are those of the fit. A head's size comes from y, so it has none yet."""
        if self.encoder:
            return Trainable(with_empty_cache(self.encoder.pooled()), [], {})
        return self._trainable(self._separated.model, None)

    def with_head(self, head: Head) -> Trainable:
        assert self.encoder
        return self._trainable(self.encoder.with_head(head, classifier=self._classifier), None)

    def of_state(self, state: TrainingState) -> Trainable:
        """The model that `state` was trained on."""
        settings = self._settings
        if bool(state.new_head) != bool(self.encoder):
            had = "a new head, and head is None" if state.new_head else f"no new head, and head is {settings.head!r}"
            raise TrainingError(f"The earlier training had {had}.")
        layout = self.head_layout(multilabel=state.multilabel)
        for key, earlier in state.head_layout.items():
            if earlier != layout.get(key):
                raise TrainingError(
                    f"The earlier training's head had the {key} {earlier!r}, and this one has {layout.get(key)!r}. "
                    "Give the same head, output_name and loss."
                )
        if state.lora_scale != self.lora_scale:
            had = f"a lora_alpha of {state.lora_scale:g} times its lora_rank" if state.lora_scale else "no lora_rank"
            raise TrainingError(f"The earlier training had {had}. Give the same lora_rank and lora_alpha.")
        trainable = self._trainable(self._headed(state), state)
        return replace(trainable, earlier=tuple(state.weights)) if state.fixed_defaults else trainable

    def head_layout(self, *, multilabel: bool) -> dict[str, str | None]:
        if self.encoder is None:
            return {}
        return self.encoder.layout(head_link(self._settings, classifier=self._classifier, multilabel=multilabel))

    def chosen(self, trainable: Trainable, roles: dict[str, Role]) -> dict[str, Role]:
        """The weights to train."""
        head = dict(zip(self.encoder.weight_names, (Role.WEIGHT, Role.BIAS), strict=True)) if self.encoder else {}
        if trainable.earlier and self._settings.weights_to_train is None:
            return {name: roles[name] for name in trainable.earlier if name in roles}
        if self.lora_scale is None:
            names = choose_weights(roles, self._settings.weights_to_train, trainable.aliases)
            return {name: roles[name] for name in names} | head
        reached = [layer for layer in trainable.adapters if roles[layer.adapters[1]].has_gradient]
        stuck = [layer for layer in trainable.adapters if layer not in reached]
        if stuck and (not reached or self._settings.weights_to_train is not None):
            raise TrainingError(
                f"No gradient of the loss reaches {quoted(stuck[0].matrix)}, so it can have no adapter."
            )
        return {name: Role.WEIGHT for layer in reached for name in layer.adapters} | head

    def exported(self, state: TrainingState, other: Original | None = None) -> tuple[Original, TrainingState]:
        """A file, and a state whose weights are ready to go into it. Adapters that cannot be merged are in the file."""
        if other is None:
            target = Original(self._headed(state), None) if self.encoder else self._file_of(state)
        else:
            target = other if self._file_of(state) is self._original else _separated(other)
        graph, weights = (
            target.model.graph,
            with_copies(state.weights, find_ties(target.model.graph) if _has_ties(state) else {}),
        )
        if state.lora_scale is not None:
            layers = [layer for layer in linear_layers(graph) if layer.adapters[0] in weights]
            for layer in (layer for layer in layers if layer.is_plain):
                weights[layer.matrix] = merged_matrix(graph, layer, weights, state.lora_scale)
                del weights[layer.adapters[0]], weights[layer.adapters[1]]
            if beside := [layer for layer in layers if not layer.is_plain]:
                target = Original(with_adapters(target.model, beside, weights, state.lora_scale), None)
        return target, replace(state, weights=weights)

    def _file_of(self, state: TrainingState) -> Original:
        """A run that began in format 1 or 2 took merged parameters for one."""
        return self._original if state.fixed_defaults else self._separated

    def _headed(self, state: TrainingState) -> Model:
        if self.encoder is None:
            return self._file_of(state).model
        link = head_link(self._settings, classifier=self._classifier, multilabel=state.multilabel)
        head = Head(state.new_head["weight"], state.new_head["bias"], link, None if state.multilabel else state.classes)
        return self.encoder.with_head(head, classifier=self._classifier)

    @cached_property
    def _ties(self) -> dict[str, str]:
        return find_ties(self._original.model.graph)

    def _trainable(self, model: Model, state: TrainingState | None) -> Trainable:
        aliases, layers = layer_names(model.graph), []
        if self._settings.lora_rank and self.lora_scale:
            layers = self._adapted_layers(model, aliases, state.weights if state else None)
            model = with_adapters(model, layers, first_adapters(layers, self._settings.lora_rank), self.lora_scale)
        elif state is None or _has_ties(state):
            stored = model.graph.initializers
            ties = {c: t for c, t in self._ties.items() if c in stored and t in stored}
            aliases, model = weight_aliases(model.graph, ties), with_ties(model, ties)
        return Trainable(with_empty_cache(model), layers, aliases)

    def _adapted_layers(
        self, model: Model, aliases: Mapping[str, str], trained: Mapping[str, Tensor] | None
    ) -> list[Linear]:
        layers, wanted = linear_layers(model.graph), self._settings.weights_to_train
        if wanted is not None:
            matrices = [layer.matrix for layer in layers]
            chosen = {
                name
                for entry in ([wanted] if isinstance(wanted, str) else wanted)
                for name in matching(matrices, entry, aliases)
            }
            head = self.encoder.weight_names if self.encoder else ()
            return [layer for layer in layers if layer.matrix in chosen and layer.matrix not in head]
        if trained is not None:
            return [layer for layer in layers if layer.adapters[0] in trained]
        graph = prepare_model(model).graph
        needed = upstream(
            graph.nodes, [find_outputs(graph, None if self.encoder else self._settings.output_name).scores]
        )
        layers = [layer for layer in layers if layer.result in needed]
        if len(layers) < 2:
            raise TrainingError(
                f"LoRA adapts all matrices but the last, and the model's main graph has {len(layers)} that MatMul, "
                "Gemm, MatMulInteger or MatMulNBits reads. Name one with weights_to_train, or leave lora_rank out."
            )
        return layers[:-1]


def _separated(original: Original) -> Original:
    model = separated(original.model)
    return original if model is original.model else Original(model, None)


def _has_ties(state: TrainingState) -> bool:
    """A run that began in format 1 or 2 took an embedding's copy for a weight of its own."""
    return not state.fixed_defaults
