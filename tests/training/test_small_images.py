"""Images that a convolution or a pool leaves nothing of."""

import pytest

from onnxloom.estimators import TrainingError
from support.training import classifier, normal, parse

NETWORK = """network (float[N,2,H,W] x) => (float[N,3] y) {
    c = Conv(x, first)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)  d = Conv(p, second)
    g = GlobalAveragePool(d)  y = Flatten(g)
}"""
MODEL, LABELS = parse(NETWORK, first=normal(4, 2, 3, 3), second=normal(3, 4, 3, 3)), [0, 1, 2]


@pytest.mark.parametrize(("sizes", "cause"), [((7, 12), "'d' gets 2 x 5"), ((1, 12), "'c' gets 1 x 12")])
def test_a_later_batch_that_is_too_small_is_refused_for_that(sizes, cause):
    fitted = classifier(MODEL).partial_fit(normal(3, 2, 12, 12), LABELS).partial_fit(normal(3, 2, 8, 9), LABELS)
    with pytest.raises(TrainingError, match=f"too small for the model: the Conv node that writes {cause}"):
        fitted.partial_fit(normal(3, 2, *sizes), LABELS)
    assert (fitted.n_iter_, fitted.stop_reason_) == (2, "max_iter")


def test_a_holdout_or_a_prediction_that_would_be_nan_is_refused():
    large, small = normal(3, 2, 12, 12), normal(3, 2, 7, 7)
    with pytest.raises(TrainingError, match="too small"):
        classifier(MODEL).fit(large, LABELS, X_val=small, y_val=LABELS)
    with pytest.raises(TrainingError, match="too small"):
        classifier(MODEL).partial_fit(large, LABELS).predict(small)
