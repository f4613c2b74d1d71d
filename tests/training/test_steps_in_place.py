"""One compiled step serves all sizes, and a large model's state is updated where it lies."""

import signal

import numpy as np
import pytest

from onnxloom.errors import RunError
from onnxloom.estimators import DivergenceError, TrainingError
from onnxloom.training.fitting import stepper
from support.models import parse
from support.training import classifier, encoder_model, normal, regression_data, regressor, sentences

ENDING = "first = Gather<axis=1>(states, zero)  y = MatMul(first, last)"
MODEL = encoder_model(ENDING, "float[N,2] y", zero=np.array(0), last=normal(6, 2))
BATCHES = [sentences(5, 7), sentences(3, 4), sentences(4, 4), sentences(1, 9)]


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setattr(stepper, "_LARGEST_SCANNED", 0)


def trained(**params):
    estimator = classifier(MODEL, **{"learning_rate": 0.05, **params})
    for batch in BATCHES:
        estimator.partial_fit(*batch)
    return estimator


def assert_close(first, second):
    np.testing.assert_allclose(first.loss_curve_, second.loss_curve_, rtol=1e-4)
    for name, value in first.trained_coef_.items():
        np.testing.assert_allclose(second.trained_coef_[name], value, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "nesterov", "adam", "adamw"])
@pytest.mark.parametrize("more", [{}, {"penalty": "l2"}, {"learning_rate": "auto"}, {"device": "cuda"}])
def test_steps_in_place_on_an_embeddings_rows_are_the_dense_steps(monkeypatch, optimizer, more, gpu):
    dense = trained(optimizer=optimizer, **more)
    monkeypatch.setattr(stepper, "_LARGEST_SCANNED", 0)
    assert_close(dense, trained(optimizer=optimizer, **more))


def test_one_native_program_takes_every_batch_and_donates_the_whole_state(in_place, compilations):
    compiled = trained(engine="compiled")
    (step,) = [program for program in compilations if program.donated]
    assert len(step.body) == 1 and len(step.body[0].aliases) == len(step.donated) == 12
    assert_close(trained(), compiled)

    count, table, before = len(compilations), compiled._state.weights["words"], compiled.get_state()
    profile = compiled.profile_step(*sentences(6, 11), runs=1)
    assert all(kernel.startswith("native:") for cost in profile.nodes for kernel in cost.kernels) and profile.nodes
    np.testing.assert_equal(compiled.get_state(), before)
    compiled.partial_fit(*sentences(2, 13))
    assert len(compilations) == count and compiled._state.weights["words"] is table


@pytest.mark.parametrize("largest_scanned", [0, 1000])
@pytest.mark.parametrize("where", [{"engine": "compiled"}, {"device": "cuda"}])
def test_an_embeddings_row_of_padding_stays_zero(monkeypatch, largest_scanned, where, gpu):
    monkeypatch.setattr(stepper, "_LARGEST_SCANNED", largest_scanned)
    text = """bag (int64[N,T] ids) => (float[N,2] y) {
        e = Gather(words, ids)  total = ReduceSum<keepdims=0>(e, one)  y = MatMul(total, last) }"""
    words, ids = normal(5, 3) * (np.arange(5) != 1)[:, None], np.array([[2, 3, 1], [4, 1, 1]])
    fitted = classifier(parse(text, words=words, one=np.array([1]), last=normal(3, 2)), **where)
    fitted.partial_fit(ids, [0, 1]).partial_fit(np.array([[0, 2, 3], [3, 4, 4]]), [0, 1])
    assert (fitted.trained_coef_["words"] != words).any(axis=1).tolist() == [True, False, True, True, True]
    np.testing.assert_allclose(fitted.predict_proba(ids[1:]), fitted.predict_proba(ids[1:, :1]), rtol=1e-6)


def test_no_gradient_of_the_size_of_an_embedding_is_made(in_place):
    (made,) = trained()._tuner._steppers.values()
    (step,) = made._functions.values()
    graph = step.session._parsed.graph
    (scatter,) = [node for node in graph.nodes if node.is_op("ScatterND")]
    assert graph.producers[scatter.inputs[1]].is_op("Gather")


def test_a_step_that_diverges_changes_nothing(in_place, engine):
    x, y = regression_data()
    estimator = regressor(optimizer="momentum", learning_rate=50.0, max_iter=100, engine=engine)
    with pytest.raises(DivergenceError):
        estimator.fit(x, y)
    state = estimator.get_state()
    assert np.abs(state["weights"]["w"]).max() > 1e6
    assert np.isfinite([state["weights"]["w"], state["optimizer"]["velocity"]["w"]]).all()


def test_the_best_weights_and_given_states_are_not_overwritten(monkeypatch):
    x, y = regression_data()
    params = {"early_stopping": True, "n_iter_no_change": 3, "learning_rate": 0.1, "max_iter": 50}
    scanned = regressor(**params).fit(x, y, X_val=x, y_val=y / 2)
    monkeypatch.setattr(stepper, "_LARGEST_SCANNED", 0)
    fitted = regressor(**params).fit(x, y, X_val=x, y_val=y / 2)
    assert_close(scanned, fitted)
    state = fitted.get_state()
    regressor().set_state(state).partial_fit(x, y)
    np.testing.assert_equal(state, fitted.get_state())


def test_a_step_on_a_gpu_is_not_profiled(gpu):
    with pytest.raises(TrainingError, match="on the CPU"):
        trained(device="cuda").profile_step(*BATCHES[0])


def test_a_fit_that_fails_on_one_sample_leaves_the_earlier_fit(in_place):
    x, y = sentences(40, 5)
    fitted = classifier(MODEL, batch_size=8, shuffle=False).fit(x, y)
    before = fitted.get_state()
    x["input_ids"][30, 0] = 20
    with pytest.raises(RunError, match="index 20"):
        fitted.fit(x, y)
    np.testing.assert_equal(fitted.get_state(), before)


def test_a_loader_that_fails_leaves_the_best_weights(in_place):
    x, y = regression_data()

    class Loader:
        passes = 0

        def __iter__(self):
            self.passes += 1
            if self.passes > 12:
                raise OSError("The disk is gone.")
            yield x, y

    failed = regressor(early_stopping=True, learning_rate=0.3, max_iter=50)
    with pytest.raises(OSError, match="disk"):
        failed.fit(Loader(), X_val=x, y_val=y / 4)
    assert 0 < failed.best_epoch_ < failed.n_iter_
    assert np.mean((failed.predict(x) - y / 4) ** 2) / 2 == pytest.approx(min(failed.validation_loss_curve_), rel=1e-4)


def test_ctrl_c_waits_for_the_step_to_reach_every_weight(in_place, monkeypatch):
    x, y = regression_data()
    params = {"batch_size": len(x), "learning_rate": 0.1}
    whole, copy, copies = regressor(max_iter=2, **params).fit(x, y), np.copyto, []

    def copy_and_interrupt(place, values):
        copy(place, values)
        copies.append(place)
        # A step writes two weights and four slots.
        if len(copies) == 7:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(np, "copyto", copy_and_interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        stopped = regressor(**params).fit(x, y)
    for key in ("weights", "optimizer", "step"):
        np.testing.assert_equal(stopped.get_state()[key], whole.get_state()[key])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_does_not_wait_for_the_compiler(in_place, monkeypatch):
    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The step went on compiling.")

    monkeypatch.setattr(stepper, "step_model", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        assert regressor().fit(*regression_data()).get_state()["step"] == 0
