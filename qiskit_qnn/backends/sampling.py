"""The interface between the parameter-shift rule and anything that can take shots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.protocol import CompiledProgram, Usage


class Group(NamedTuple):
    """Consecutive rows that take the same number of shots.

    In a ``paired`` group, rows 2k and 2k + 1 are the two shifts of one angle. They must see the
    same noise model, so a device runs them on the same qubits.
    """

    rows: int
    shots: int
    paired: bool = False


class Samples(NamedTuple):
    """The result of one call to a sampler.

    ``means`` is (rows, terms): each term's ±1 outcome, averaged over the row's shots. For a program
    with bins it is (rows, bins): the fraction of the row's shots in each bin.
    """

    means: Floats
    usage: Usage
    job_ids: tuple[str, ...] = ()


class Sampler(CompiledProgram, ABC):
    """A compiled program whose terms hold only I and Z, all read from the same shots."""

    def estimate(self, calls: Sequence[Sequence[Group]]) -> Usage:
        """Work out what these calls would spend, in this order, from now on."""
        groups = [group for call in calls for group in call]
        return Usage(
            jobs=len(calls),
            circuits=sum(group.rows for group in groups),
            shots=sum(group.rows * group.shots for group in groups),
        )

    @abstractmethod
    def sample(
        self,
        angles: Floats,
        groups: Sequence[Group],
        rng: np.random.Generator,
        key: str | None = None,
    ) -> Samples:
        """Run (rows, slots) angles in one call, with noise independent from row to row.

        ``groups`` covers the rows in order, and none is empty. ``key`` names the call.
        """
