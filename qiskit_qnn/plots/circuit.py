"""The circuit, through Qiskit's drawer."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Parameter, ParameterExpression

from qiskit_qnn.circuits.amplitudes import is_amplitude_encoding
from qiskit_qnn.plots.canvas import SIZE, Model, axes, fitted_qnn

_GATE_INCHES, _TITLE_INCHES = 0.66, 0.55
_COLUMNS = 24
_MOST_GATES = 400
_LONGEST_ANGLE = 12


def plot_circuit(model: Model, *, ax: Axes | None = None) -> Axes:
    """Draw a model's circuit, over the scaled features x and the weights w.

    An angle with a long expression is shown as θ, and only the first 400 gates are drawn.

    Parameters
    ----------
    model : QNNClassifier, QNNRegressor or Pipeline
        A fitted estimator, or a pipeline that ends in one.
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
    >>> plots.plot_circuit(model).get_title(loc="left").splitlines()[0]
    '2 qubits, 18 gates'
    """
    qnn = fitted_qnn(model)
    whole = qnn.circuit_
    circuit, n_named = _abridged(whole)
    title = f"{whole.num_qubits} qubits, {len(whole):,} gates"
    if len(circuit) < len(whole):
        title += f", of which the first {len(circuit)} are shown"
    if n_named and qnn.encoding == "reuploading":
        title += f"\nEach θ is a trained sum over the {qnn.n_features_in_} features"
    elif n_named:
        title += "\nEach θ stands for a longer expression"

    is_own = ax is None
    ax = axes(ax)
    drawn_for = ax.get_window_extent().width
    circuit.draw("mpl", ax=ax, fold=_COLUMNS, idle_wires=True, style="iqp")
    ax.set_title(title, loc="left")
    # Qiskit sizes its letters by the axes' width, which keeping the aspect may narrow.
    ax.apply_aspect()
    _rescale(ax, ax.get_window_extent().width / drawn_for)
    if is_own:
        fit_figure(ax)
    return ax


def fit_figure(ax: Axes) -> None:
    """Resize a figure that holds only a circuit, so that its gates have a readable size."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    drawn_for = ax.get_window_extent().width
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    width, height = _GATE_INCHES * (right - left), _GATE_INCHES * (top - bottom)
    whole_width, whole_height = max(width, SIZE[0]), height + _TITLE_INCHES
    figure.set_layout_engine("none")
    figure.set_size_inches(whole_width, whole_height)
    ax.set_position((0, 0, width / whole_width, height / whole_height))
    _rescale(ax, ax.get_window_extent().width / drawn_for)


def _abridged(whole: QuantumCircuit) -> tuple[QuantumCircuit, int]:
    """The first gates, with short names for long angles, and how many were named."""
    circuit = QuantumCircuit(*whole.qregs)
    names: dict[ParameterExpression, Parameter] = {}
    for instruction in whole.data[:_MOST_GATES]:
        operation = instruction.operation
        if is_amplitude_encoding(operation):
            operation = Instruction("Amplitudes of x", operation.num_qubits, 0, [])
        if any(map(_is_long, operation.params)):
            operation = operation.to_mutable()
            operation.params = [
                names.setdefault(angle, Parameter(f"θ[{len(names)}]")) if _is_long(angle) else angle
                for angle in operation.params
            ]
        circuit.append(operation, instruction.qubits)
    return circuit, len(names)


def _is_long(angle: object) -> bool:
    if not isinstance(angle, ParameterExpression):
        return False
    return len(angle.parameters) > 2 or len(str(angle)) > _LONGEST_ANGLE


def _rescale(ax: Axes, factor: float) -> None:
    """Scale the letters and the lines of a drawn circuit."""
    for text in ax.texts:
        text.set_fontsize(factor * float(text.get_fontsize()))
    outlined: list[Line2D | Patch] = [*ax.lines, *ax.patches]
    for artist in outlined:
        artist.set_linewidth(factor * artist.get_linewidth())
