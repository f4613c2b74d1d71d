"""Batches as Hugging Face's collators make them."""

from collections import UserDict

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.base import clone

from onnxloom.estimators import TrainingError
from support.decoders import VOCABULARY, decoder, first_past, step_feeds
from support.models import parse, run
from support.training import assert_same_weights, classifier, encoder_model, normal, regressor, sentences

PARAMS = {"learning_rate": 0.01, "max_iter": 2, "random_state": 0}
IDS = np.random.default_rng(0).integers(1, VOCABULARY, (2, 5))
NEXT = np.column_stack([IDS[:, 1:], [-100, -100]])
BIGRAMS = """bigrams (int64[N,T] input_ids) => (float[N,T,23] logits) {{
    e = Gather(words, input_ids)  {}  logits = MatMul(h, out)
}}"""


def bigrams(middle):
    return parse(BIGRAMS.format(middle), words=normal(VOCABULARY, 4), out=normal(4, VOCABULARY))


@pytest.mark.parametrize("estimator", [classifier, regressor])
def test_the_labels_of_a_dict_are_y(estimator):
    pairs = [sentences(5, 7), sentences(4, 3)]
    dicts = [UserDict({**x, "labels": y}) for x, y in pairs]
    given, collated = (estimator(encoder_model(), head="mean", **PARAMS).fit(data) for data in (pairs, dicts))
    assert_same_weights(given.partial_fit(*pairs[0]), collated.partial_fit(dicts[0]))


@pytest.mark.parametrize("kind", ["concat", "attention", "multi_head", "grouped"])
def test_a_decoder_whose_cache_leaves_the_size_of_a_head_open_is_tuned(kind):
    model, feeds = decoder(kind), step_feeds(IDS, 0)
    chances = log_softmax(run(model, feeds | first_past(model, batch=2))[0], axis=2)
    fitted = classifier(model, lora_rank=2, **PARAMS).fit([feeds | {"labels": IDS}])
    assert fitted.loss_curve_[0] == pytest.approx(
        -np.take_along_axis(chances[:, :-1], IDS[:, 1:, None], 2).mean(), 1e-5
    )
    assert fitted.loss_curve_[1] < fitted.loss_curve_[0]


def test_a_decoders_labels_are_shifted_and_its_positions_are_made():
    mask = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    x = {"input_ids": IDS, "attention_mask": mask}
    whole = x | {"position_ids": np.array([[0, 0, 0, 1, 2], [0, 1, 2, 3, 3]])}
    following = np.array([[-100, -100, *IDS[0, 3:], -100], [*IDS[1, 1:4], -100, -100]])
    given = classifier(decoder("concat"), **PARAMS).fit([(whole, following)])
    for batch in (x | {"labels": np.where(mask, IDS, -100)}, x | {"labels": following}):
        collated = classifier(decoder("concat"), **PARAMS).fit([batch])
        assert_same_weights(given, collated)
    np.testing.assert_array_equal(collated.predict_proba(x), given.predict_proba(whole))


@pytest.mark.parametrize(
    ("middle", "y"),
    [
        ("h = Tanh(e)", NEXT),
        ("m = Softmax<axis=1>(e)  h = Add(m, e)", IDS),
        # An encoder that is not yet trained hardly looks at other tokens.
        ("m = Softmax<axis=1>(e)  s = Constant<value_float=1e-4>()  f = Mul(m, s)  h = Add(f, e)", IDS),
    ],
)
def test_without_a_cache_a_trial_shows_whether_the_model_is_causal(middle, y):
    collated = classifier(bigrams(middle), **PARAMS).fit([{"input_ids": IDS, "labels": IDS}])
    assert_same_weights(collated, classifier(bigrams(middle), **PARAMS).fit([({"input_ids": IDS}, y)]))


def test_a_causal_model_with_no_cache_gets_its_positions_too():
    text = """placed (int64[N,T] input_ids, int64[N,T] position_ids) => (float[N,T,23] logits) {
        e = Gather(words, input_ids)  p = Gather(places, position_ids)  h = Add(e, p)  logits = MatMul(h, out)
    }"""
    model = parse(text, words=normal(VOCABULARY, 4), places=normal(5, 4), out=normal(4, VOCABULARY))
    whole = {"input_ids": IDS, "position_ids": np.tile(np.arange(5), (2, 1))}
    collated = classifier(model, **PARAMS).fit([{"input_ids": IDS.tolist(), "labels": IDS.tolist()}])
    assert_same_weights(collated, classifier(model, **PARAMS).fit([(whole, NEXT)]))


def test_a_dicts_labels_are_shifted_wherever_they_are_given():
    batch, model = {"input_ids": IDS, "labels": IDS}, bigrams("h = Tanh(e)")
    given = classifier(model, **PARAMS | {"learning_rate": 0.5, "max_iter": 20}).fit([(IDS, NEXT)])
    assert_same_weights(given, clone(given).fit([(batch, batch["labels"])]))
    assert given.score(batch) == given.score(batch, batch["labels"]) == given.score(IDS, NEXT) > 0.5


def test_labels_that_are_neither_the_tokens_nor_the_next_are_refused():
    noisy = np.where(np.arange(5) == 2, 0, IDS)
    with pytest.raises(TrainingError, match="unclear whether they are to be shifted"):
        classifier(bigrams("h = Tanh(e)"), **PARAMS).fit([{"input_ids": noisy, "labels": IDS}])


@pytest.mark.parametrize("first", [IDS, NEXT])
def test_a_batch_that_fits_both_ways_is_taken_as_the_others(first):
    ids, labels = np.array([[3, 7, 7, 5]]), np.array([[-100, 7, -100, -100]])
    y = np.array([[7, -100, -100, -100]]) if first is IDS else labels
    collated, given = (classifier(bigrams("h = Tanh(e)"), **PARAMS) for _ in range(2))
    collated.partial_fit({"input_ids": IDS, "labels": first}).partial_fit({"input_ids": ids, "labels": labels})
    assert_same_weights(collated, given.partial_fit(IDS, NEXT).partial_fit(ids, y))


def tagger():
    text = "tagger (int64[N,T] input_ids) => (float[N,T,3] logits) { logits = Gather(words, input_ids) }"
    return parse(text, words=normal(VOCABULARY, 3))


def test_a_taggers_labels_are_not_shifted_where_they_are_its_tokens_by_chance():
    ids, labels = np.array([[20, 2, 1]]), np.array([[-100, 2, 1]])
    collated = classifier(tagger(), **PARAMS).fit([{"input_ids": ids, "labels": labels}])
    assert_same_weights(collated, classifier(tagger(), **PARAMS).fit([(ids, labels)]))


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_may_be_one_token_long(order):
    short, padded = (IDS[:, :1], np.array([[2], [-100]])), (IDS[:, :2], np.array([[2, -100], [-100, -100]]))
    found, wanted = (
        classifier(tagger(), shuffle=False, **PARAMS).fit([batch, (IDS, IDS % 3)][::order]).partial_fit(*batch)
        for batch in (short, padded)
    )
    assert_same_weights(found, wanted)
    assert found.predict(IDS).shape == IDS.shape


def test_where_no_trial_can_show_it_the_fit_says_why():
    model = bigrams("q, s, z = DynamicQuantizeLinear(e)  h = DequantizeLinear(q, s, z)")
    with pytest.raises(TrainingError, match="cannot tell whether it is causal"):
        classifier(model, **PARAMS).fit([{"input_ids": IDS, "labels": IDS}])
    # Batches of a masked language model, which by chance hide no token.
    labels = (np.full(IDS.shape, -100), IDS[::-1], IDS)
    collated = classifier(model, **PARAMS).fit([{"input_ids": IDS, "labels": y} for y in labels])
    assert_same_weights(collated, classifier(model, **PARAMS).fit([(IDS, y) for y in labels]))


def test_partial_fit_passes_over_a_batch_with_no_label():
    unlabelled = np.full(IDS.shape, -100)
    estimator = classifier(bigrams("h = Tanh(e)"), **PARAMS).partial_fit(IDS, unlabelled).partial_fit(IDS, IDS[::-1])
    before = estimator.get_state()
    np.testing.assert_equal(estimator.partial_fit(IDS, unlabelled).get_state(), before)
    assert estimator.n_iter_ == 1
