"""``qiskit-qnn backends``"""

from typing import TYPE_CHECKING, Any

import click

from qiskit_qnn.cli.options import json_option
from qiskit_qnn.cli.output import Output
from qiskit_qnn.errors import StorageError
from qiskit_qnn.text_tables import table_lines

if TYPE_CHECKING:
    from qiskit_qnn.runs.ledger import Charge


@click.command()
@click.option("--reset", metavar="NAME", help="Start this entry's ledger again from nothing spent.")
@json_option
def backends(reset: str | None, as_json: bool) -> None:
    """List the backends, with the budget spent and left."""
    from qiskit_qnn.backends.config import load_config
    from qiskit_qnn.runs.ledger import Ledger

    config, output = load_config(), Output(as_json)
    if reset is not None:
        ledger = Ledger(reset)
        if not ledger.exists() and config.entry(reset).kind != "ibm":
            raise click.UsageError(f"The entry {reset!r} is free, so it has no ledger to reset.")
        ledger.reset()
        output.add(f"Reset the ledger of {reset!r}.", "", reset=reset)

    listed: dict[str, dict[str, Any]] = {}
    rows = [["name", "kind", "settings", "budget"]]
    damage = None
    for name, entry in config.entries.items():
        listed[name] = entry.model_dump(exclude_unset=True)
        settings = {k: v for k, v in listed[name].items() if k not in ("kind", "max_qpu_seconds")}
        budget = "free"
        if (cap := listed[name].get("max_qpu_seconds")) is not None:
            try:
                charges = list(Ledger(name).charges().values())
            except StorageError as error:
                damage, budget = error, "unknown"
            else:
                budget, figures = _spending(charges, cap)
                listed[name].update(figures)
        title = f"{name} (default)" if name == config.default else name
        rows.append([title, entry.kind, ", ".join(f"{k}={v}" for k, v in settings.items()), budget])
    output.add(*table_lines(rows, text_columns=4), "", f"From {config.source}.")
    output.add(default=config.default, source=config.source, backends=listed)
    output.finish()
    if damage:
        raise damage


def _spending(charges: list["Charge"], cap: float) -> tuple[str, dict[str, float]]:
    """What an entry has spent, in words and as figures. Unbilled work counts at its limit."""
    # A job that IBM has never listed has most likely not been taken.
    charges = [charge for charge in charges if charge.unseen_since is None]
    spent = sum(charge.held for charge in charges)
    unbilled = sum(charge.held for charge in charges if charge.stage != "billed")
    units = sum(charge.resource_units or 0.0 for charge in charges)
    left = max(0.0, cap - spent)
    words = f"{spent:,.1f} of {cap:g} QPU seconds spent, {left:,.1f} left"
    if unbilled:
        words += f"; {unbilled:,.1f} of those spent are time limits, until the bills are final"
    if units:
        words += f"; {units:,.3f} resource units billed"
    return words, {
        "spent_qpu_seconds": spent,
        "left_qpu_seconds": left,
        "unbilled_qpu_seconds": unbilled,
        "billed_resource_units": units,
    }
