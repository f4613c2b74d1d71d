"""Shuffling, stopping, warm starts, checkpoints, divergence, Ctrl-C and the frozen front."""

import json
import signal
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from onnxloom import OnnxLoomError
from onnxloom.estimators import Constant, DivergenceError, OnnxRegressor, TrainingError
from onnxloom.runtime.planner import Planner
from onnxloom.training.fitting import devices
from onnxloom.training.fitting.stepper import Stepper
from support.models import parse
from support.training import (
    assert_same_weights,
    class_data,
    classifier,
    linear_model,
    normal,
    regression_data,
    regressor,
)

X, Y = regression_data()
FIXTURES = Path(__file__).parent.parent / "fixtures" / "training"


def test_a_seed_reproduces_the_shuffle(engine):
    first, again, other = (regressor(random_state=s, learning_rate=0.1, engine=engine).fit(X, Y) for s in (1, 1, 2))
    assert_same_weights(first, again)
    assert first.loss_curve_ == again.loss_curve_ != other.loss_curve_


def record_batches(monkeypatch, then=lambda batches: None):
    seen, take_steps = [], Stepper.take_steps

    def recording(self, state, examples, batches, scalars):
        seen.extend(batches.tolist())
        then(seen)
        return take_steps(self, state, examples, batches, scalars)

    monkeypatch.setattr(Stepper, "take_steps", recording)
    return seen


def test_each_epoch_visits_every_sample_once_in_a_new_order(monkeypatch):
    batches = record_batches(monkeypatch)
    regressor(batch_size=8, max_iter=2).fit(X, Y)
    assert list(map(len, batches)) == ([8] * 8 + [6]) * 2
    first, second = (np.concatenate(epoch).tolist() for epoch in (batches[:9], batches[9:]))
    assert sorted(first) == sorted(second) == list(range(70)) != first != second


def test_tol_stops_a_fit_that_gains_nothing_and_none_does_not():
    stopped = regressor(tol=10.0, n_iter_no_change=3, max_iter=20).fit(X, Y)
    assert (stopped.n_iter_, stopped.stop_reason_) == (4, "converged")
    whole = regressor(learning_rate=1e-30, max_iter=20).fit(X, Y)
    assert (whole.n_iter_, whole.stop_reason_) == (20, "max_iter")


def test_early_stopping_keeps_the_weights_that_did_best_on_the_validation_data():
    held_x, held_y = X[:30], Y[:30] / 2
    fitted = regressor(early_stopping=True, n_iter_no_change=3, learning_rate=0.1, max_iter=100)
    curve = fitted.fit(X, Y, X_val=held_x, y_val=held_y).validation_loss_curve_
    assert fitted.stop_reason_ == "early_stopping"
    assert len(curve) == fitted.n_iter_ == np.argmin(curve) + 4
    assert np.mean((fitted.predict(held_x) - held_y) ** 2) / 2 == pytest.approx(min(curve), rel=1e-4)


def test_early_stopping_holds_samples_out_by_itself(monkeypatch):
    batches = record_batches(monkeypatch)
    fitted = regressor(early_stopping=True, validation_fraction=0.2, max_iter=1).fit(X, Y)
    assert sum(map(len, batches)) == 56
    assert len(fitted.validation_loss_curve_) == 1


def test_warm_start_partial_fit_and_set_state_all_continue_the_same_run():
    whole = regressor(max_iter=6).fit(X, Y)
    warm = regressor(max_iter=3, warm_start=True).fit(X, Y).fit(X, Y)
    partial = regressor()
    for _ in range(6):
        partial.partial_fit(X, Y)
    state = regressor(max_iter=5).fit(X, Y).get_state()
    moved = regressor(random_state=9).set_state(state).partial_fit(X, Y)
    assert len(state["loss_curve"]) == 5
    for other in (warm, partial, moved, regressor(max_iter=6).fit(X, -Y).fit(X, Y)):
        assert_same_weights(whole, other)
        assert other.loss_curve_ == whole.loss_curve_


def test_a_warm_start_may_change_the_optimizer_but_not_the_choice_of_weights():
    fitted = regressor(warm_start=True).fit(X, Y).set_params(optimizer="momentum").fit(X, Y)
    assert (fitted.n_iter_, list(fitted.get_state()["optimizer"])) == (10, ["velocity"])
    with pytest.raises(TrainingError, match="earlier training was of 'w', 'b'"):
        fitted.set_params(weights_to_train=["b"]).fit(X, Y)
    assert fitted.n_iter_ == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4}, "format 4"),
        ({"rate": "fast"}, "rate"),
        ({"holdout": 1}, "holdout"),
        ({"weights": {"w": np.zeros(3)}, "optimizer": {}}, "has shape"),
        ({"weights": {"v": np.zeros(3)}, "optimizer": {}}, "no weight named 'v'"),
        ({"weights": {"w": np.full((3, 1), np.nan)}}, "not finite"),
        ({"weights": None}, "A state is a dict"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    fitted = regressor(max_iter=1).fit(X, Y)
    with pytest.raises(TrainingError, match=message):
        fitted.set_state(fitted.get_state() | change)
    assert fitted.n_iter_ == 1


def interrupt_at(step):
    def interrupt(batches):
        if len(batches) >= step:
            signal.raise_signal(signal.SIGINT)

    return interrupt


@pytest.mark.parametrize("early_stopping", [False, True])
def test_ctrl_c_keeps_the_weights_and_the_checkpoint_resumes_to_the_same_result(tmp_path, monkeypatch, early_stopping):
    x, y = class_data()
    y, path = np.array(["a", "b", "c"])[y], tmp_path / "run.ckpt"
    params = {"learning_rate": "cosine", "learning_rate_init": 0.1, "max_iter": 8, "early_stopping": early_stopping}
    whole = classifier(**params).fit(x, y)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="interrupted after 3 epochs"):
        record_batches(patch, interrupt_at(12))
        stopped = classifier(checkpoint=path, **params).fit(x, y)
    assert stopped.stop_reason_ == "interrupted"
    assert stopped.score(x, y) > 0.6
    resumed = classifier(random_state=5, **params).fit(x, y, resume_from=path)
    assert_same_weights(resumed, whole)
    assert (resumed.loss_curve_, resumed.validation_loss_curve_) == (whole.loss_curve_, whole.validation_loss_curve_)
    assert resumed.predict(x).tolist() == whole.predict(x).tolist()


def test_a_checkpoint_is_versioned_json_and_plain_arrays(tmp_path):
    x, y = class_data()
    fitted = classifier().fit(x, np.array(["a", "b", "c"])[y])
    fitted.save_checkpoint(tmp_path / "c")
    with zipfile.ZipFile(tmp_path / "c") as archive:
        assert json.loads(archive.read("header.json"))["format"] == 3
        for member in set(archive.namelist()) - {"header.json"}:
            assert np.load(archive.open(member), allow_pickle=False).dtype == np.float32
    assert classifier().load_checkpoint(tmp_path / "c").predict(x).tolist() == fitted.predict(x).tolist()


def test_a_failed_write_leaves_the_earlier_checkpoint_whole(tmp_path, monkeypatch):
    path = tmp_path / "c"
    regressor(checkpoint=path, max_iter=1).fit(X, Y)
    before = path.read_bytes()

    def disk_full(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", disk_full)
    with pytest.raises(OnnxLoomError, match="No space left"):
        regressor(checkpoint=path).fit(X, Y)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_bad_checkpoints_are_refused(tmp_path):
    def archive(name, header, array=None):
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("header.json", json.dumps(header))
            with file.open("0.npy", "w") as member:
                np.save(member, array)
        return tmp_path / name

    (tmp_path / "cut").write_bytes((FIXTURES / "checkpoint_format_1.ckpt").read_bytes()[:500])
    for path, message in [
        (tmp_path / "absent", "Cannot read"),
        (tmp_path / "cut", "damaged"),
        (archive("newer", {"format": 4}), "format 4"),
        (archive("pickled", {"format": 1, "weights": {"w": {"npy": "0.npy"}}}, np.array([{}])), "damaged"),
    ]:
        with pytest.raises(TrainingError, match=message):
            regressor().load_checkpoint(path)


def test_checkpoint_format_1_still_resumes():
    """The fixture is `regressor(max_iter=2, learning_rate=0.1, shuffle=False)` after its fit."""
    params = {"max_iter": 4, "learning_rate": 0.1, "shuffle": False}
    resumed = regressor(**params).fit(X, Y, resume_from=FIXTURES / "checkpoint_format_1.ckpt")
    np.testing.assert_allclose(resumed.loss_curve_, regressor(**params).fit(X, Y).loss_curve_, rtol=1e-5)
    assert regressor().load_checkpoint(FIXTURES / "checkpoint_format_1.ckpt").n_iter_ == 2


def test_a_checkpoint_of_format_1_is_written_again_as_format_3(tmp_path):
    old = regressor().load_checkpoint(FIXTURES / "checkpoint_format_1.ckpt")
    old.save_checkpoint(tmp_path / "c")
    state = regressor().load_checkpoint(tmp_path / "c").get_state()
    assert (state["format"], state["holdout"], state["step"]) == (3, None, 6)
    np.testing.assert_equal(state, old.get_state())


def test_checkpoint_format_2_still_resumes():
    """The fixture is that of format 1, with an anchor of 0.1 and the training data as its holdout."""
    params = {"max_iter": 4, "learning_rate": 0.1, "shuffle": False, "anchor": 0.1}
    resumed = regressor(**params).fit(X, Y, resume_from=FIXTURES / "checkpoint_format_2.ckpt")
    np.testing.assert_allclose(resumed.loss_curve_, regressor(**params).fit(X, Y).loss_curve_, rtol=1e-5)
    loaded = regressor().load_checkpoint(FIXTURES / "checkpoint_format_2.ckpt")
    assert loaded.holdout_["score_after"] == pytest.approx(loaded.score(X, Y))


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_earlier_formats_go_on_under_the_defaults_that_they_had(version, tmp_path):
    path, params = FIXTURES / f"checkpoint_format_{version}.ckpt", {"max_iter": 4, "tol": None, "engine": "numpy"}
    had = regressor(learning_rate=1e-3, early_stopping=False, **params).fit(X, Y, resume_from=path)
    OnnxRegressor(linear_model()).load_checkpoint(path).save_checkpoint(tmp_path / "again")
    for stored in (path, tmp_path / "again"):
        assert_same_weights(OnnxRegressor(linear_model(), **params).fit(X, Y, resume_from=stored), had)
    loaded = OnnxRegressor(linear_model(), **params).load_checkpoint(path)
    assert_same_weights(loaded.partial_fit(X, Y).partial_fit(X, Y), had)


def test_checkpoint_format_3_still_resumes():
    """The fixture is that of two epochs under the defaults, with a seed of 0."""
    estimator = OnnxRegressor(linear_model(), max_iter=4, random_state=0, engine="numpy")
    resumed = estimator.fit(X, Y, resume_from=FIXTURES / "checkpoint_format_3.ckpt").loss_curve_
    np.testing.assert_allclose(resumed, estimator.fit(X, Y).loss_curve_, rtol=1e-4)


def test_divergence_stops_with_a_message_and_leaves_finite_weights(engine):
    estimator = regressor(optimizer="sgd", learning_rate=50.0, max_iter=100, engine=engine)
    with pytest.raises(DivergenceError, match=r"diverged in epoch \d+.*learning rate"):
        estimator.fit(X, Y)
    assert estimator.stop_reason_ == "diverged"
    assert np.isfinite(estimator.loss_curve_).all() and np.isfinite(estimator.predict(X)).all()
    assert np.abs(estimator.trained_coef_["w"]).max() > 1e6


def test_missing_values_are_blamed_on_the_data_and_an_earlier_fit_survives():
    fitted = regressor().fit(X, Y)
    before = fitted.predict(X)
    with pytest.raises(TrainingError, match="X contains NaN"):
        fitted.fit(np.where(X > 2, np.nan, X), Y)
    np.testing.assert_array_equal(fitted.predict(X), before)


@dataclass
class Halted(Constant):
    def rates(self, steps, total):
        return np.where(steps < 3, self.rate, 0)


def test_a_schedule_of_ones_own():
    assert_same_weights(
        regressor(learning_rate=Halted(0.1)).fit(X, Y), regressor(learning_rate=0.1, max_iter=1).fit(X, Y)
    )


def test_progress_goes_to_standard_error(capsys, monkeypatch):
    regressor(max_iter=2).fit(X, Y)
    assert capsys.readouterr() == ("", "")
    regressor(max_iter=2, verbose=1).fit(X, Y, X_val=X, y_val=Y)
    out, err = capsys.readouterr()
    assert not out and [line[:15] for line in err.splitlines()] == ["epoch 1/2, loss", "epoch 2/2, loss"]
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    regressor(max_iter=2, verbose=1).fit(X, Y)
    assert "━" in capsys.readouterr().err


def test_the_plot_shows_both_curves():
    from matplotlib.figure import Figure

    fitted = regressor().fit(X, Y, X_val=X[:9], y_val=Y[:9])
    lines = fitted.plot_loss(Figure().add_subplot()).get_lines()
    assert [list(line.get_ydata()) for line in lines] == [fitted.loss_curve_, fitted.validation_loss_curve_]


def test_the_frozen_front_runs_once(monkeypatch):
    rows_seen, find = [], Planner.function_for

    def counted_sine(x):
        rows_seen.append(len(x))
        return np.sin(x)

    monkeypatch.setattr(
        Planner, "function_for", lambda p, node: counted_sine if node.op_type == "Sin" else find(p, node)
    )
    text = """g (float[N,3] x) => (float[N,1] y) {
        h = MatMul(x, first)\n s = Sin(h)\n size = Shape(s)\n same = Reshape(s, size)\n y = MatMul(same, last) }"""
    model, totals = parse(text, first=normal(3, 4), last=normal(4, 1)), []
    for epochs in (1, 9):
        regressor(model, weights_to_train="last", max_iter=epochs).fit(X, Y)
        totals.append(sum(rows_seen) - sum(totals))
    assert totals[0] == totals[1] < 2 * len(X)


def test_a_front_that_mixes_the_rows_of_a_batch_stays_in_the_step():
    text = "g (float[N,3] x) => (float[N,1] y) { m = ReduceMean(x, axes)\n c = Sub(x, m)\n y = MatMul(c, w) }"
    model = parse(text, axes=np.array([0]), w=np.ones((3, 1), np.float32))
    fitted = regressor(model, batch_size=10, shuffle=False, learning_rate=1e-30, max_iter=1).fit(X, Y)
    batches = X.reshape(7, 10, 3)
    predicted = (batches - batches.mean(axis=1, keepdims=True)).sum(axis=2).reshape(-1)
    assert fitted.loss_curve_[0] == pytest.approx(np.mean((predicted - Y) ** 2) / 2, rel=1e-5)


@pytest.mark.parametrize(("first", "steps"), [("r = Identity(x)", 3), ("r = Reshape(x, shape)", 18)])
def test_a_model_exported_with_a_fixed_batch_size(first, steps):
    text = f"g (float[4,3] x) => (float[4,1] y) {{ {first}\n y = Gemm(r, w, b) }}"
    model = parse(text, shape=np.array([4, 3]), w=normal(3, 1), b=normal(1))
    fitted = regressor(model, optimizer="sgd", learning_rate=0.2, max_iter=10).fit(X, Y, X_val=X[:7], y_val=Y[:7])
    assert fitted.get_state()["step"] == 10 * steps
    assert fitted.score(X, Y) > 0.99
    assert fitted.get_trained_onnx().graph.input == model.graph.input


def test_a_stretch_of_steps_is_one_call_of_the_compiled_engine(monkeypatch):
    sessions, session_class = [], devices.InferenceSession

    def opening(model, engine, threads):
        sessions.append((engine, threads, [node.op_type for node in model.graph.nodes]))
        return session_class(model, engine=engine, threads=threads)

    monkeypatch.setattr(devices, "InferenceSession", opening)
    OnnxRegressor(linear_model(), learning_rate=1e-3, early_stopping=False, max_iter=3, threads=1).fit(X, Y)
    assert sessions == [("compiled", 1, ["Scan"])]


def test_a_model_that_squeezes_the_axis_of_a_single_row():
    model = parse("g (float[N,3] x) => (float[N] y) { z = MatMul(x, w)\n y = Squeeze(z) }", w=normal(3, 1))
    fitted = regressor(model, batch_size=69).fit(X, Y)
    np.testing.assert_allclose(fitted.predict(X[:1]), fitted.predict(X)[:1], rtol=1e-6)


def test_dropout_in_the_front_draws_anew_at_each_step():
    text = "g (float[N,3] x) => (float[N,1] y) { d = Dropout(x, ratio, training)\n y = MatMul(d, w) }"
    model = parse(text, w=normal(3, 1), ratio=np.float32(0.02), training=np.array(True))
    assert len(set(regressor(model, learning_rate=1e-30, shuffle=False).fit(X, Y).loss_curve_)) > 1
