"""Linear algebra over GF(2), with an integer's bits as a vector."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import xor


def parity(bits: int) -> int:
    return bits.bit_count() & 1


def ones(bits: int) -> Iterator[int]:
    """The positions of the set bits, lowest first."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def restrict(mask: int, basis: Sequence[int]) -> int:
    """The mask that gives the same parities on coordinates in ``basis``."""
    return sum(parity(mask & vector) << index for index, vector in enumerate(basis))


def strides(basis: Iterable[int]) -> list[int]:
    """The strides of a Gray-code walk over the span: step k XORs stride ``trailing_zeros(k)``."""
    return list(accumulate(basis, xor))


class Span:
    """A growing subspace. ``basis`` holds the independent vectors in the order they came."""

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        self._by_top_bit: dict[int, tuple[int, int]] = {}
        for vector in vectors:
            self.add(vector)

    def __len__(self) -> int:
        return len(self.basis)

    def __contains__(self, vector: int) -> bool:
        return not self._reduce(vector)[0]

    def add(self, vector: int) -> None:
        rest, coordinates = self._reduce(vector)
        if rest:
            self._by_top_bit[rest.bit_length()] = rest, coordinates | 1 << len(self.basis)
            self.basis.append(vector)

    def coordinates(self, member: int) -> int:
        """The basis vectors whose XOR is ``member``, as bits."""
        return self._reduce(member)[1]

    def echelon(self) -> list[int]:
        """An ascending basis in which no vector holds another's top bit."""
        reduced: list[int] = []
        for _, (vector, _) in sorted(self._by_top_bit.items()):
            for lower in reduced:
                vector = min(vector, vector ^ lower)
            reduced.append(vector)
        return reduced

    def _reduce(self, vector: int) -> tuple[int, int]:
        coordinates = 0
        while row := self._by_top_bit.get(vector.bit_length()):
            vector ^= row[0]
            coordinates ^= row[1]
        return vector, coordinates
