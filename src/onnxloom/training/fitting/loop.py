"""Epochs: shuffling, stretches of steps, validation, stopping and checkpoints."""

import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress

import numpy as np

from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.parts import Parts
from onnxloom.training.data.rows import Rows
from onnxloom.training.errors import DivergenceError, TrainingError
from onnxloom.training.fitting.devices import Cpu, StepRun
from onnxloom.training.fitting.interrupts import interrupts_delayed
from onnxloom.training.fitting.optimizers import SLOTS, step_scalars
from onnxloom.training.fitting.rate import automatic_scalars, choose_rate, cut_on_plateau, follow_gradients
from onnxloom.training.fitting.resident import Resident
from onnxloom.training.fitting.state import TrainingState, write_checkpoint, zeros_for
from onnxloom.training.fitting.stepper import Stepper
from onnxloom.training.loss.arithmetic import working_dtype
from onnxloom.training.reports.progress import Report, progress
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor

# A stretch of steps is one call. It is kept this short for Ctrl-C and the progress bar, and its data this small.
_STRETCH_SECONDS = 0.2
_STRETCH_BYTES = 32 << 20


class Loop:
    """Trains `state` in place. However `run` ends, the state is left with finite weights."""

    def __init__(
        self,
        stepper: Stepper,
        settings: Settings,
        state: TrainingState,
        examples: Parts[Rows],
        validation: Parts[Rows] | None,
    ) -> None:
        self._stepper, self._settings, self._state = stepper, settings, state
        self._examples, self._validation = examples, validation
        self._stops_early = bool(settings.early_stopping) and validation is not None
        self._batch = self._batch_for(max(examples.sizes))
        stepper.expect_sizes(examples.sample[0], self._batch)
        stepper.has_outliers = state.has_outliers
        self._steps_an_epoch = sum(-(-size // self._batch_for(size)) * n for size, n in examples.sizes.items())
        self._slots = SLOTS[settings.optimizer]
        batch_bytes = sum(values[:1].nbytes for values in examples.sample[0].values()) * self._batch
        self._stretch = 1
        self._longest_stretch = 1 if stepper.in_place else max(1, _STRETCH_BYTES // max(1, batch_bytes))
        # Each weight followed by its slots, on the device.
        self._arrays: list[Tensor] = []
        with stepper.device.active(), np.errstate(all="ignore"):
            self._load()
            self._check_data([*examples.sample, *(validation.sample if validation else ())], trusts_masks=True)

    def run(self, last_epoch: int, original: Mapping[str, Tensor] | None, *, may_stop: bool) -> None:
        """`original` is epoch 0 for early stopping, unless those weights are not to be ended with."""
        state, settings = self._state, self._settings
        with self._stepper.device.active(), np.errstate(all="ignore"):
            state.stop_reason = None
            try:
                if self._stops_early and original is not None:
                    self._enter_start(original)
                if settings.has_automatic_rate and state.rate is None:
                    choose_rate(
                        state, self._stepper, settings, self._arrays, self._examples, self._batch, self._longest_stretch
                    )
                elif settings.has_automatic_rate:
                    self._stepper.scale_steps(state.step_scales)
                self._run_epochs(last_epoch, may_stop)
            except KeyboardInterrupt:
                state.stop_reason = "interrupted"
                if self._stops_early:
                    with suppress(KeyboardInterrupt):
                        self._enter(self._weights(), len(state.loss_curve) + 1)
            finally:
                self._store(may_stay=not may_stop)
                if self._stops_early and state.best_weights and state.stop_reason != "diverged":
                    state.weights = {name: value.copy() for name, value in state.best_weights.items()}

    def dry_step(self) -> StepRun:
        """A step on the first batch. The state stays as it is."""
        examples = self._examples.sample[0]
        batch = take_rows(examples, np.arange(self._batch) % count_rows(examples))
        self._stepper.scale_steps(self._state.step_scales if self._settings.has_automatic_rate else {})
        return self._stepper.dry_step(self._arrays, batch, [values[0, ...] for values in self._scalars(1)])

    def _enter_start(self, original: Mapping[str, Tensor]) -> None:
        """What the epochs have to beat: the original, and the weights that a warm start begins with."""
        state = self._state
        is_warm = bool(state.loss_curve) and not state.best_weights
        if not state.best_weights:
            state.best_loss = None
        self._enter([self._stepper.device.put(original[name]) for name in state.weights], 0)
        if is_warm:
            self._enter(self._weights(), len(state.loss_curve))

    def _enter(self, weights: list[Tensor], epoch: int) -> None:
        assert self._validation is not None
        self._keep_if_best(self._stepper.mean_loss(weights, self._validation), weights, epoch)

    def _keep_if_best(self, loss: float, weights: list[Tensor], epoch: int) -> None:
        state = self._state
        if loss < (np.inf if state.best_loss is None else state.best_loss):
            if self._stops_early:
                copies = (self._stepper.device.get(weight).copy() for weight in weights)
                state.best_weights = dict(zip(state.weights, copies, strict=True))
                state.best_epoch = epoch
            # Last, so that Ctrl-C during the copy does not leave a best loss whose weights are gone.
            state.best_loss = loss

    def _run_epochs(self, last_epoch: int, may_stop: bool) -> None:
        state, settings, first = self._state, self._settings, len(self._state.loss_curve)
        with progress(state, last_epoch, settings.verbose) as report:

            def report_epoch(done: float) -> None:
                report((len(state.loss_curve) - first + done) / (last_epoch - first))

            while len(state.loss_curve) < last_epoch and not (may_stop and self._has_stalled()):
                self._finish_epoch(self._run_epoch(report_epoch), may_stop)
                report_epoch(0)
        stalled = "early_stopping" if self._stops_early else "converged"
        state.stop_reason = stalled if may_stop and self._has_stalled() else "max_iter"

    def _has_stalled(self) -> bool:
        watching = self._stops_early or self._settings.tol is not None
        return watching and self._state.stale_epochs >= self._settings.n_iter_no_change

    def _run_epoch(self, report: Report) -> float:
        state, first = self._state, self._state.step
        # The order follows from the seed and the epoch alone, so a resumed fit needs no generator's state.
        rng = np.random.default_rng((state.seed, len(state.loss_curve) + 1)) if self._settings.shuffle else None
        total, count, norms = 0.0, 0, []
        for examples in self._examples.in_order(rng):
            size = count_rows(examples)
            batch = self._batch_for(size)
            (losses, part_norms), done = np.empty((2, -(-size // batch))), 0
            scalars = self._scalars(len(losses))
            # What each step's loss is a mean over: its samples, or its tokens that have a label.
            terms = np.minimum(batch, size - batch * np.arange(len(losses)))
            for batches in self._stretches(size, batch, rng):
                these = slice(done, done + len(batches))
                with interrupts_delayed() if self._stepper.in_place else nullcontext():
                    figures = self._take_steps(examples, batches, [values[these] for values in scalars])
                losses[these], part_norms[these], done = figures[:, 0], figures[:, -1], these.stop
                if self._stepper.objective.class_axis:
                    terms[these] = self._stepper.objective.count_labels(examples, batches)
                report(min(1, (state.step - first) / self._steps_an_epoch))
            total += float((losses * terms).sum())
            count += int(terms.sum())
            norms += part_norms.tolist()
        if self._settings.has_automatic_rate:
            follow_gradients(state, np.array(norms))
        return total / max(1, count)

    def _take_steps(self, examples: Rows, batches: Tensor, scalars: list[Tensor]) -> Tensor:
        started = time.perf_counter()
        # A trial of the rate may have met outliers that the fit does not.
        self._stepper.has_outliers = self._state.has_outliers
        arrays, figures = self._stepper.take_steps(self._arrays, examples, batches, scalars)
        # A step in place has checked itself.
        results = [figures] if self._stepper.in_place else [figures[:, 0], *arrays]
        if not all(np.isfinite(values).all() for values in results):
            self._check_data([take_rows(examples, batches.ravel())])
            raise self._diverged()
        self._arrays = arrays
        self._state.step += len(batches)
        self._state.has_outliers = self._stepper.has_outliers
        if len(batches) == self._stretch and 4 * (time.perf_counter() - started) < _STRETCH_SECONDS:
            self._stretch = min(4 * self._stretch, self._longest_stretch)
        return figures

    def _batch_for(self, size: int) -> int:
        """The batch size for a part of so many samples."""
        wanted = size if self._examples.are_steps else min(self._settings.batch_size, size)
        return self._stepper.objective.fixed_batch or wanted

    def _scalars(self, n_steps: int) -> list[Tensor]:
        steps = self._state.step + np.arange(n_steps)
        if (schedule := self._settings.schedule) is None:
            scalars = automatic_scalars(self._state, self._settings, steps, self._steps_an_epoch)
        else:
            rates = np.asarray(schedule.rates(steps, self._settings.max_iter * self._steps_an_epoch), np.float64)
            if rates.shape != steps.shape or not (rates >= 0).all():
                raise TrainingError(f"The schedule {schedule} must give a rate from 0 up for each step.")
            scalars = step_scalars(self._settings, rates, steps)
        return self._stepper.scalars(scalars, self._state.seed, steps)

    def _stretches(self, size: int, batch: int, rng: np.random.Generator | None) -> Iterator[Tensor]:
        """The samples of each step on a part, in matrices with a row for each step."""
        order = np.arange(size) if rng is None or self._examples.are_steps else rng.permutation(size)
        if self._stepper.objective.fixed_batch:
            order = np.resize(order, -(-size // batch) * batch)
        whole = len(order) - len(order) % batch
        batches = order[:whole].reshape(-1, batch)
        while len(batches):
            stretch, batches = batches[: self._stretch], batches[self._stretch :]
            yield stretch
        if whole < len(order):
            yield order[None, whole:]

    def _finish_epoch(self, loss: float, may_stop: bool) -> None:
        state, settings, watched = self._state, self._settings, loss
        if self._validation is not None:
            state.validation_loss_curve.append(self._stepper.mean_loss(self._weights(), self._validation))
            watched = state.validation_loss_curve[-1] if self._stops_early else loss
        state.loss_curve.append(loss)
        best = np.inf if state.best_loss is None else state.best_loss
        # An automatic rate suits targets of any size, so a small loss must not pass for one that has stopped falling.
        is_relative = settings.has_automatic_rate and settings.loss != "log_loss"
        least_gain = (settings.tol or 0) * (min(1, abs(best)) if is_relative else 1)
        state.stale_epochs = 0 if watched < best - least_gain else state.stale_epochs + 1
        self._keep_if_best(watched, self._weights(), len(state.loss_curve))
        if may_stop:
            cut_on_plateau(state)
        if settings.checkpoint is not None:
            self._store()
            write_checkpoint(state, settings.checkpoint)

    def _check_data(self, parts: list[Rows], *, trusts_masks: bool = False) -> None:
        """Infinities are at home in an attention mask, so only those that spoil the loss are refused.

        That takes a forward pass, which a plain mask is spared until a step has failed.
        """
        for examples in parts:
            floats = (values.reshape(len(values), -1) for values in examples.values() if values.dtype.kind == "f")
            floats = (values for values in floats if not (trusts_masks and _is_mask(values)))
            suspects = np.flatnonzero(np.any([~np.isfinite(values).all(axis=1) for values in floats], axis=0))
            if suspects.size and not np.isfinite(
                self._stepper.mean_loss(self._weights(), [take_rows(examples, suspects)])
            ):
                raise TrainingError("Input X contains NaN or infinity, which the model passes on to the loss.")

    def _diverged(self) -> DivergenceError:
        self._state.stop_reason = "diverged"
        return DivergenceError(
            f"Training diverged in epoch {len(self._state.loss_curve) + 1}: the loss or a weight is no longer finite. "
            f"The last finite weights, of step {self._state.step}, are kept. Lower the learning rate or scale the data."
        )

    def _weights(self) -> list[Tensor]:
        return self._arrays[:: 1 + len(self._slots)]

    def _load(self) -> None:
        state = self._state
        if state.optimizer.keys() != set(self._slots):
            state.optimizer = {slot: zeros_for(state.weights) for slot in self._slots}
            state.step, state.rate = 0, None
        groups = (state.weights, *(state.optimizer[slot] for slot in self._slots))
        dtypes = {name: working_dtype(p.original.dtype) for name, p in self._stepper.objective.parameters.items()}
        device = self._stepper.device

        def on_device(group: Mapping[str, Tensor], name: str) -> Tensor:
            if isinstance(group, Resident) and group.device is device:
                return group.arrays[name]
            return device.put(np.require(group[name], dtypes[name], ["C", "W"]))

        self._arrays = [on_device(group, name) for name in state.weights for group in groups]

    def _store(self, *, may_stay: bool = False) -> None:
        """With `may_stay`, what is on a GPU is fetched only when it is read."""
        state, device, stride = self._state, self._stepper.device, 1 + len(self._slots)
        stays = may_stay and not isinstance(device, Cpu)
        arrays = self._arrays if stays else list(map(device.get, self._arrays))
        groups = (dict(zip(state.weights, arrays[at::stride], strict=True)) for at in range(stride))
        state.weights, *slots = (Resident(device, group) if stays else group for group in groups)
        state.optimizer = dict(zip(self._slots, slots, strict=True))


def _is_mask(values: Tensor) -> bool:
    """Zeros, and minus infinity."""
    return bool(values.max(initial=-np.inf) == 0 and ((values == 0) | np.isneginf(values)).all())
