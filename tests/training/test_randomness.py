import pytest

from qiskit_qnn.training.randomness import Stream, generator, generators


@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1, 2**32, 2**127 + 5, 2**128, 3**150])
@pytest.mark.parametrize("first", [0, 12_345, 2**32 - 9, 2**32 - 4])
def test_generators_made_at_once_are_those_made_one_by_one(seed, first):
    positions = range(first, first + 9)
    at_once = generators(seed, Stream.SHUFFLE, 3, positions)
    for rng, position in zip(at_once, positions, strict=True):
        alone = generator(seed, Stream.SHUFFLE, 3, position)
        assert rng.bit_generator.state == alone.bit_generator.state
