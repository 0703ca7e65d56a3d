"""The ``qiskit-qnn`` command.

Its modules import the rest of the package inside their functions, so that ``--help`` is instant.
"""

import atexit
import gc
from collections.abc import Sequence

import click

from qiskit_qnn.cli.check import check
from qiskit_qnn.cli.commands import crossval, estimate, predict, train
from qiskit_qnn.cli.listings import backends, runs
from qiskit_qnn.cli.output import OutputClosedError, lasting_streams, require_output_written
from qiskit_qnn.errors import QNNError
from qiskit_qnn.runs import repeats

_OBJECTS_BETWEEN_COLLECTIONS, _COLLECTIONS_BETWEEN_OLDER_ONES = 100_000, 50


@click.group(
    commands=[train, predict, crossval, estimate, check, backends, runs],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="qiskit-qnn")
def command() -> None:
    """Train quantum neural networks on simulators and IBM devices.

    Start with: qiskit-qnn train iris
    """


@lasting_streams()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and turn a user's mistake into one line and an exit status."""
    if arguments is None:  # The process is ours, and not that of a program that calls us.
        _spare_the_garbage_collector()
    try:
        status: int = command.main(arguments, "qiskit-qnn", standalone_mode=False) or 0
        require_output_written()
        repeats.ended_cleanly()
        return status
    except OutputClosedError:
        return 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except click.Abort:
        return _fail("Interrupted.", 130)
    except (QNNError, ValueError, OSError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__, 1)
    finally:
        repeats.was_cut_short()  # After a clean end, nothing is left for this to keep.


def _spare_the_garbage_collector() -> None:
    """Collect garbage less often: it would search the imports' lasting objects again and again."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, _COLLECTIONS_BETWEEN_OLDER_ONES)
    atexit.register(gc.freeze)


def _fail(message: str, status: int) -> int:
    click.echo(f"Error: {' '.join(message.split())}", err=True)
    return status
