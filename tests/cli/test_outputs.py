"""Where the command's files and lines go."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from qiskit_qnn import load
from qiskit_qnn.cli import main
from qiskit_qnn.notices import COMPILING

TRAIN = "train iris --backend exact --max-steps 2 --seed 0"


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


@pytest.mark.parametrize("name", ["n" * 300, "dangling", "loop", "''"], ids=lambda name: name[:8])
@pytest.mark.parametrize(
    "line", [f"{TRAIN} --out", f"{TRAIN} --report", "crossval iris --report", "predict m d --out"]
)
def test_a_name_that_cannot_be_written_is_refused_before_any_work(line, name, capsys):
    Path("dangling").symlink_to("missing/target")
    Path("loop").symlink_to("loop")
    assert main(shlex.split(f"{line} {name}")) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "Can't write" in err


def test_a_model_goes_through_a_link_and_predictions_through_a_fifo(run):
    Path("latest.qnn").symlink_to("real.qnn")
    run(f"{TRAIN} --out latest.qnn")
    assert Path("latest.qnn").is_symlink()
    os.mkfifo("out.csv")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(Path("out.csv").read_text)
        run("predict real.qnn iris --out out.csv")
    assert reading.result() == run("predict real.qnn iris")


@pytest.mark.parametrize("extra", ["", "--json"])
def test_closed_pipes_stop_no_work(extra):
    with closed_pipe() as out, closed_pipe() as err, redirect_stdout(out), redirect_stderr(err):
        assert main(shlex.split(f"{TRAIN} --verbose --out m.qnn {extra}")) == 0
    assert load("m.qnn")[-1].n_iter_ == 2


def test_streams_that_were_never_open_stop_no_work():
    with redirect_stdout(None), redirect_stderr(None):
        assert main(shlex.split(f"{TRAIN} --out m.qnn")) == 0
    assert load("m.qnn")[-1].n_iter_ == 2


def test_output_that_cannot_be_written_is_an_error_once_the_model_is_saved(capsys):
    Path("log").touch()
    with os.fdopen(os.open("log", os.O_RDONLY), "w") as out, redirect_stdout(out):
        assert main(shlex.split(f"{TRAIN} --out m.qnn")) == 1
    assert "Can't write to standard output" in capsys.readouterr().err
    assert load("m.qnn")[-1].n_iter_ == 2


def test_paid_predictions_that_nobody_read_are_not_paid_for_again(run, ibm_server):
    run(f"{TRAIN} --n-qubits 2 --n-layers 1 --out m.qnn")
    line = "predict m.qnn iris --backend ibm --predict-shots 4"
    with closed_pipe() as out, redirect_stdout(out):
        assert main(shlex.split(line)) == 0
    assert len(run(line).splitlines()) == 151
    assert len(ibm_server.jobs) == 1


@pytest.mark.slow
def test_a_process_whose_reader_has_left_writes_its_files_and_ends_quietly():
    code = "import sys; from qiskit_qnn.cli import main; sys.exit(main())"
    words = shlex.split(f"{TRAIN} --out m.qnn --report r.html")
    with closed_pipe() as out:
        command = [sys.executable, "-c", code, *words]
        ended = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr.removeprefix(f"{COMPILING}\n")) == (0, "")
    assert load("m.qnn")[-1].n_iter_ == 2
    assert "</html>" in Path("r.html").read_text()
