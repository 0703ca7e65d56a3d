"""Pictures of the figures in ``qiskit_qnn.analysis``. Each takes that function's arguments."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from qiskit.circuit import Parameter

from qiskit_qnn.analysis import gradient_variance
from qiskit_qnn.analysis.ensemble import Seed, Subject, ensemble_of
from qiskit_qnn.analysis.gradients import Family, ObservableChoice, weight_index, weight_variances
from qiskit_qnn.analysis.states import entanglements, fidelity_histograms, kl_divergence
from qiskit_qnn.plots.canvas import GREY, axes, name_ticks, short_label, tidy

# A variance below this is rounding error, and would stretch a logarithmic axis.
_ZERO = 1e-28


def plot_gradient_variance(
    circuit: "Family | pd.Series",
    *,
    widths: Iterable[int] | None = None,
    observable: ObservableChoice = None,
    parameter: int | str | Parameter | None = None,
    samples: int = 1000,
    random_state: Seed = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the gradient's variance against width or, for one circuit, as a bar for each weight.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, estimator, Pipeline, list of these, callable or pandas.Series
        What ``analysis.gradient_variance`` takes, or a Series that it returned.
    widths : iterable of int, optional
        Numbers of qubits. ``circuit`` is then an estimator, fitted or not, or a function from a
        width to a circuit or a fitted model.
    observable : str, observable, list of observables or callable, optional
        "global" is Z on all the qubits, and "local" is Z on the first. It may also be one or more
        of Qiskit's Pauli observables, or a function from a width to those. By default, a circuit
        has the global one and a model has its own outputs. Several are averaged over.
    parameter : int, str or Parameter, optional
        The one weight to differentiate by, or its index or its name. By default, all of them.
    samples : int, default=1000
        The number of random draws.
    random_state : int or Generator, optional
        Seeds the draws, so that the result repeats.
    label : str, optional
        The name in the legend. To compare several, draw each with a label on the same ``ax``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from qiskit.circuit.library import efficient_su2
    >>> from qiskit_qnn import plots
    >>> plots.plot_gradient_variance(efficient_su2, widths=[2, 3, 4], samples=100).get_yscale()
    'log'
    """
    if widths is None and not (isinstance(circuit, pd.Series | list | tuple) or callable(circuit)):
        ensemble, rng = ensemble_of(circuit), np.random.default_rng(random_state)
        variances = weight_variances(ensemble, observable, samples, rng)
        names = [weight.name for weight in ensemble.weights]
        if parameter is not None:
            index = weight_index(parameter, ensemble.weights)
            variances, names = variances[[index]], [names[index]]
        ax = axes(ax)
        ax.bar(range(len(variances)), variances, label=label and short_label(label))
        name_ticks(ax.xaxis, names)
        ax.set(xlabel="Weight", title=f"Gradient variance: {variances.mean():.3g} on average")
    else:
        by_width = circuit
        if not isinstance(by_width, pd.Series):
            by_width = gradient_variance(
                circuit,
                widths=widths,
                observable=observable,
                parameter=parameter,
                samples=samples,
                random_state=random_state,
            )
        ax = axes(ax)
        _draw_by_width(ax, by_width, label)
    ax.set_ylabel("Variance of the derivative")
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False)
    tidy(ax)
    return ax


def _draw_by_width(ax: Axes, variances: pd.Series, label: str | None) -> None:
    variances, words = variances.sort_index(), [short_label(label)] if label else []
    positive = variances[variances > _ZERO]
    if positive.index.nunique() > 1:
        slope = np.polyfit(positive.index, np.log(positive), 1)[0]
        words.append(f"× {np.exp(slope):.2f} for each qubit")
    shown = positive if len(positive) else variances
    ax.plot(shown.index, shown.to_numpy(), marker="o", label=": ".join(words))
    if len(positive):
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Qubits", title="Gradient variance against width")


def plot_expressibility(
    circuit: Subject,
    *,
    samples: int = 5000,
    bins: int = 75,
    random_state: Seed = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the histogram of fidelities between a circuit's states, and that of Haar-random ones.

    The title gives the value of ``analysis.expressibility``.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, ProbabilityQNN, fitted estimator or Pipeline
        What to analyse. Its weights are drawn uniformly from [0, 2π), and a model's features from
        the range that it scales them to.
    samples : int, default=5000
        The number of pairs of states.
    bins : int, default=75
        The number of equal bins of the fidelity.
    random_state : int or Generator, optional
        Seeds the draws, so that the result repeats.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from qiskit.circuit.library import efficient_su2
    >>> from qiskit_qnn import plots
    >>> plots.plot_expressibility(efficient_su2(2)).get_xlabel()
    'Fidelity between two states'
    """
    shares, log_haar = fidelity_histograms(ensemble_of(circuit), samples, bins, random_state)
    ax, edges = axes(ax), np.linspace(0, 1, bins + 1)
    ax.stairs(shares, edges, fill=True, alpha=0.7, label="this circuit")
    ax.stairs(np.exp(log_haar), edges, color="black", baseline=None, label="Haar-random states")
    title = f"Expressibility: a KL divergence of {kl_divergence(shares, log_haar):.3g}"
    ax.set(xlabel="Fidelity between two states", ylabel="Share of the pairs", title=title)
    return _finished(ax)


def plot_entangling_capability(
    circuit: Subject, *, samples: int = 1000, random_state: Seed = None, ax: Axes | None = None
) -> Axes:
    """Plot the histogram of the entanglement of a circuit's states.

    Lines mark its mean, which is ``analysis.entangling_capability``, and the mean of Haar-random
    states.

    Parameters
    ----------
    circuit : QuantumCircuit, QNN, ProbabilityQNN, fitted estimator or Pipeline
        What to analyse. Its weights are drawn uniformly from [0, 2π), and a model's features from
        the range that it scales them to.
    samples : int, default=1000
        The number of states.
    random_state : int or Generator, optional
        Seeds the draws, so that the result repeats.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. ``ax.figure.savefig(path)`` writes the picture to a file.

    Examples
    --------
    >>> from qiskit.circuit.library import real_amplitudes
    >>> from qiskit_qnn import plots
    >>> plots.plot_entangling_capability(real_amplitudes(2, reps=0)).get_title()
    'Entangling capability: 0.000'
    """
    ensemble = ensemble_of(circuit)
    found, size = entanglements(ensemble, samples, random_state), 2 ** len(ensemble.qubits)
    counts, edges = np.histogram(found, 50, (0, 1))
    ax = axes(ax)
    ax.stairs(counts / samples, edges, fill=True, alpha=0.7, label="this circuit")
    ax.axvline(found.mean(), color="black", label="its mean")
    ax.axvline((size - 2) / (size + 1), color=GREY, ls="--", label="mean of Haar-random states")
    title = f"Entangling capability: {found.mean():.3f}"
    ax.set(xlabel="Meyer-Wallach entanglement", ylabel="Share of the states", title=title)
    return _finished(ax)


def _finished(ax: Axes) -> Axes:
    ax.set_xlim(-0.02, 1.02)
    ax.legend(frameon=False, loc="best")
    tidy(ax)
    return ax
