"""A step of a whole public ``fit``, against JAX's compiled gradient alone."""

from benchmarks.cases import FIT_STEPS, Case
from benchmarks.contenders import JAX, OUR_FIT, OURS
from benchmarks.peers import check_agreement
from benchmarks.report import figure, heading, line, verdict
from benchmarks.runs import Run

_CASES = Case(4, 32, target=4), Case(8, 32, target=10)


def main() -> None:
    columns = "A step of `fit`, µs", "JAX's gradient, µs", "× ours", "Target"
    heading("A step of a whole fit", "Qubits × rows", *columns)
    with Run(OUR_FIT) as fit, Run(OURS) as network, Run(JAX) as peer:
        for case in _CASES:
            for run in (fit, network, peer):
                run.start(case)
            exact = network.outputs, network.gradient
            check_agreement(JAX, case, (peer.outputs, peer.gradient), exact)
            first_loss, last_loss = fit.outputs
            if not last_loss < first_loss:
                raise SystemExit(f"The fit on {case.label} learnt nothing.")
            ours, theirs = fit.warm_seconds() / FIT_STEPS, peer.warm_seconds()
            ratio, times = theirs / ours, (figure(1e6 * ours), figure(1e6 * theirs))
            line(case.label, *times, f"**{figure(ratio)}**", verdict(ratio, case.target))
