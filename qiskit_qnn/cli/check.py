"""The ``check`` command, which tests a device with two small jobs and says what they show."""

from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from qiskit_qnn.cli.options import Destination, json_option
from qiskit_qnn.cli.output import Output, usage_words
from qiskit_qnn.text_tables import table_lines

if TYPE_CHECKING:
    from qiskit_qnn.backends.check import Findings

#: Whether a test passed, or None if it wasn't made, and what it showed.
Verdict = tuple[bool | None, str]

_WORDS = {True: "ok", False: "WARNING", None: "not tested"}
_NO_ROOM: Verdict = None, "Its job didn't fit in what was left of the limit."


@click.command()
@click.option("--backend", required=True, help="A device or its rehearsal: ibm, fake_fez…")
@click.option(
    "--report",
    type=Destination(),
    # An earlier check's page was paid for, so the default never replaces it.
    default=lambda: f"check-{datetime.now():%Y-%m-%d-%H%M%S}.html",
    show_default="check-DATE-TIME.html",
    help="The page to write.",
)
@json_option
def check(backend: str, report: Path, as_json: bool) -> int:
    """Test a device, for at most 10 QPU seconds.

    Two small jobs with known answers show whether bits are read rightly, each tile's error,
    whether grouped shifts agree with single ones, and the bill against the estimate. Later
    estimates use the prices that the bills show. The exit status is 1 unless the bits are right.
    """
    from qiskit_qnn.backends.check import check_device
    from qiskit_qnn.backends.resolve import resolve_backend
    from qiskit_qnn.cli.report import fact_rows, write_page
    from qiskit_qnn.estimators.provenance import versions

    found, output = check_device(resolve_backend(backend)), Output(as_json)
    verdicts = {
        "bits": _bits(found),
        "tiles": _tiles(found),
        "shifts": _shifts(found),
        "bill": _bill(found),
    }
    summary = [[name.title(), _WORDS[passed], words] for name, (passed, words) in verdicts.items()]
    are_bits_right = verdicts["bits"][0]
    if are_bits_right is False:  # Any other fault makes a fit worse or dearer, but not wrong.
        summary[0][1] = "FAILED"
    title, tables = f"A check of {found.device['name']}", _tables(found)
    output.add(
        f"{title}: {usage_words(found.estimate)}, by the estimate.",
        "",
        *table_lines(summary, text_columns=3),
        passed={name: passed for name, (passed, _) in verdicts.items()},
        **vars(found),
        versions=versions(),
        report=report,
    )
    output.finish()
    facts = {name: f"{passed}. {words}" for name, passed, words in summary}
    setting = {key: value for key, value in found.device.items() if key != "qubits"}
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    tables["Setting"] = fact_rows({**setting, "checked_at": now, "versions": versions()})
    write_page(report, title=title, facts=facts, tables=tables)
    output.add("", f"Wrote the page to {report}. It names no account, so it is safe to send on.")
    return 0 if are_bits_right else 1


def _bits(found: "Findings") -> Verdict:
    if found.mixed_up is None:
        return _NO_ROOM
    advice = "Don't train or predict on this device, and please send us the page."
    if found.mixed_up:
        qubits = ", ".join(map(str, found.mixed_up))
        return False, f"These qubits' bits are inverted or in another's place: {qubits}. {advice}"
    if found.is_garbled:
        return False, f"Most bits don't give back the known states that were sent. {advice}"
    n_bits = sum(len(tile.qubits) for tile in found.tiles)
    return True, f"None of the {n_bits} bits is inverted or in another's place."


def _tiles(found: "Findings") -> Verdict:
    if not found.tiles:
        return _NO_ROOM
    errors = sorted(tile.error for tile in found.tiles)
    words = (
        f"⟨Z⟩ is off by {errors[len(errors) // 2]:.3f} on the median tile, "
        f"and by {errors[-1]:.3f} on the worst. Under {found.resolution:.3f} may be shot noise."
    )
    if bad := [str(tile.qubits) for tile in found.tiles if tile.is_bad]:
        words += (
            f" Bad tiles, {len(bad)} of {len(errors)}: {', '.join(bad)}. A fit counts such tiles "
            "for less, and the entry's 'qubits' can leave them out."
        )
    return not bad, words


def _shifts(found: "Findings") -> Verdict:
    if (shifts := found.shifts) is None:
        return _NO_ROOM
    words = (
        f"Derivatives from grouped and from single shifts differ by "
        f"{shifts.grouped_from_single:.3f}, where shot noise gives {shifts.shot_noise:.3f}. They "
        f"are {shifts.grouped_from_exact:.3f} and {shifts.single_from_exact:.3f} from exact."
    )
    advice = "" if shifts.agree else " Crosstalk between a tile's qubits would do that."
    return shifts.agree, words + advice


def _bill(found: "Findings") -> Verdict:
    if found.bills is None or found.prices is None:
        return None, "A rehearsal has no bill."
    billed = sum(bill.billed or 0.0 for bill in found.bills)
    estimate, prices = sum(bill.estimate for bill in found.bills), found.prices
    words = (
        f"{billed:.1f} QPU seconds were billed for jobs estimated at {estimate:.1f}. Estimates "
        f"now add {prices.extra_overhead:.1f} s a job and {1000 * prices.per_set:.1f} ms a "
        f"parameter set to IBM's formula, and count its shots {prices.rate:.2f} times."
    )
    if any(bill.billed is None for bill in found.bills):
        return False if found.dear_bills else None, f"Not every bill is final. So far, {words}"
    return not found.dear_bills, words


def _tables(found: "Findings") -> dict[str, Any]:
    """The page's tables by their headings, each as rows of which the first names the columns."""
    from qiskit_qnn.cli.report import job_rows

    tiles = [
        [
            ", ".join(map(str, tile.qubits)),
            f"{tile.error:.3f}",
            ", ".join(f"{share:.1%}" for share in tile.misread),
            "bad" if tile.is_bad else "",
        ]
        for tile in found.tiles
    ]
    return {
        "Jobs": job_rows([asdict(bill) for bill in found.bills or ()]),
        "Tiles": [["Qubits", "Error of ⟨Z⟩", "Known bits misread", ""], *tiles],
    }
