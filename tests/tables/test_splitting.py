"""The quick search for a pair of bytes, against Python's own."""

from itertools import product

from qiskit_qnn.tables.text import has_pair


def test_a_pair_is_found_wherever_python_finds_it():
    texts = [bytes(letters) for length in range(7) for letters in product(b"a \n", repeat=length)]
    for text, pair in product(texts, [b"  ", b"\n ", b" \n"]):
        assert has_pair(text, pair) == (pair in text)
