"""The device's map. Qiskit's own needs Graphviz, so the qubits are placed by their couplers."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from qiskit_qnn.arrays import Floats
from qiskit_qnn.backends.hardware.chip import Chip
from qiskit_qnn.backends.resolve import BackendLike
from qiskit_qnn.plots.canvas import GREY, Model, axes, colours, fitted_qnn, short_label

MAP_SIZE = (11.0, 7.2)
_IDLE = "#e5e7eb"
_ROUNDS = 300


def plot_device(model: Model, *, backend: BackendLike = None, ax: Axes | None = None) -> Axes:
    """Draw a device's qubits, and colour those that the model's next job would use.

    A job runs many copies of the circuit side by side, and each copy gets a colour. For a real
    device this reads the calibration, which is free.

    Parameters
    ----------
    model : QNNClassifier, QNNRegressor or Pipeline
        A fitted estimator, or a pipeline that ends in one.
    backend : str, dict or BackendV2, optional
        A device or its rehearsal, such as "fake_fez". By default, the model's own backend.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from qiskit_qnn import QNNClassifier, plots
    >>> X, y = make_moons(30, random_state=0)
    >>> model = QNNClassifier(n_qubits=2, n_layers=2, backend="exact", random_state=0).fit(X, y)
    >>> plots.plot_device(model, backend="fake_fez").get_title()  # doctest: +ELLIPSIS
    '... copies of the circuit, on ... of the 156 qubits of fake_fez'
    """
    qnn = fitted_qnn(model)
    sampler = qnn._on_device(backend)
    device, tiles = sampler.device, sampler.tiles
    chip = Chip.read(device.target, qnn.n_qubits_)

    ax = axes(ax, MAP_SIZE)
    places = _qubit_positions(chip)
    tile_of = {qubit: number for number, tile in enumerate(tiles) for qubit in tile}
    palette = [tuple(0.6 * colour + 0.4) for colour in colours(len(tiles))]
    _draw_couplers(ax, chip, places, tile_of, palette)
    _draw_qubits(
        ax, places, [palette[tile_of[q]] if q in tile_of else _IDLE for q in range(chip.n_qubits)]
    )
    copies = "One copy" if len(tiles) == 1 else f"{len(tiles)} copies"
    ax.set_title(
        f"{copies} of the circuit, on {len(tile_of)} of the {chip.n_qubits} qubits of "
        f"{short_label(device.name)}"
    )
    return ax


def _draw_couplers(
    ax: Axes,
    chip: Chip,
    places: Floats,
    tile_of: dict[int, int],
    palette: list[tuple[float, ...]],
) -> None:
    pairs = [(a, b) for a, beside in enumerate(chip.neighbours) for b in beside if a < b]
    dead = [(a, b) for a, b in pairs if b not in chip.coupler_errors.get(a, {})]
    used = [(a, b) for a, b in pairs if a in tile_of and tile_of[a] == tile_of.get(b)]
    idle = [pair for pair in pairs if pair not in {*dead, *used}]

    def lines(couplers: list[tuple[int, int]], **style: Any) -> LineCollection:
        drawn = LineCollection([places[list(pair)] for pair in couplers], zorder=1, **style)
        ax.add_collection(drawn)
        return drawn

    lines(idle, colors="#cbd0d8", linewidths=1.5)
    lines(used, colors=[palette[tile_of[a]] for a, _ in used], linewidths=6)
    if dead:
        broken = lines(dead, colors="crimson", linewidths=1.5, linestyles=":")
        ax.legend(
            [broken], ["out of service"], frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0)
        )


def _draw_qubits(ax: Axes, places: Floats, fills: list[Any]) -> None:
    ax.set_axis_off()
    ax.set_aspect("equal")
    (left, bottom), (right, top) = places.min(axis=0) - 0.6, places.max(axis=0) + 0.6
    ax.set(xlim=(left, right), ylim=(bottom, top))
    ax.apply_aspect()
    points_per_coupler = 72 * ax.get_window_extent().width / ax.figure.dpi / (right - left)
    diameter = min(28.0, 0.75 * points_per_coupler)
    ax.scatter(
        places[:, 0],
        places[:, 1],
        s=diameter**2,
        c=to_rgba_array(fills),
        edgecolors=GREY,
        linewidths=0.4,
    )
    for qubit, (x, y) in enumerate(places):
        ax.text(x, y, str(qubit), ha="center", va="center_baseline", fontsize=0.42 * diameter)


def _qubit_positions(chip: Chip) -> Floats:
    """Place the qubits on the page, as (qubits, 2), so that distances follow the couplers."""
    coupled = np.zeros((chip.n_qubits, chip.n_qubits), bool)
    for qubit, beside in enumerate(chip.neighbours):
        coupled[qubit, list(beside)] = True
    if chip.n_qubits < 3 or not coupled.any():
        return np.array([(qubit % 10, -(qubit // 10)) for qubit in range(chip.n_qubits)], float)
    hops = shortest_path(coupled, unweighted=True)
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() + 1

    # Classical scaling gives the start, and stress majorization evens the couplers out.
    centring = np.eye(len(hops)) - 1 / len(hops)
    spreads, directions = np.linalg.eigh(-centring @ hops**2 @ centring / 2)
    places: Floats = directions[:, :-3:-1] * np.sqrt(spreads[:-3:-1].clip(0))
    places += np.random.default_rng(0).normal(0, 0.01, places.shape)  # Twins must come apart.
    weights = np.divide(1, hops**3, out=np.zeros_like(hops), where=hops > 0)
    inverse = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights)
    for _ in range(_ROUNDS):
        pulls = weights * hops / cdist(places, places).clip(1e-9)
        places = inverse @ (pulls.sum(axis=1, keepdims=True) * places - pulls @ places)
    # Qubit 0 goes to the top left.
    return places * np.where(places[0] * [-1, 1] < 0, -1, 1)
