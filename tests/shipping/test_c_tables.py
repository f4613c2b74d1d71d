"""The constants that a C host is compiled with."""

import pytest

from onnxloom.shipping.c_tables import packed_words


@pytest.mark.parametrize(
    ("word", "packed"),
    [
        (0, "00"),
        (-1, "01"),
        (63, "7e"),
        (-64, "7f"),
        (64, "8001"),
        (2**31, "8080808010"),
        (2**63 - 1, "feffffffffffffffff01"),
        (-(2**63), "ffffffffffffffffff01"),
    ],
)
def test_a_word_of_a_tape_takes_only_the_bytes_it_needs(word, packed):
    assert bytes(packed_words([word])).hex() == packed
