"""The GPU's kernel against the CPU's: in Numba's CUDA simulator, and on a GPU if there is one."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qiskit_qnn.backends.native.cpu.kernel import CpuKernel
from qiskit_qnn.backends.native.cuda import card, tables
from qiskit_qnn.backends.native.frame import GATE
from qiskit_qnn.backends.native.schedule import make_schedule
from qiskit_qnn.backends.resolve import resolve_backend
from qiskit_qnn.circuits.outputs import Bins
from qiskit_qnn.circuits.program import Entangler
from qiskit_qnn.errors import ConfigError, TooWideError
from tests.backends.native.programs import build, layered, random_program, random_terms
from tests.support.cards import (
    any_card,  # noqa: F401
    fake_card,
    has_gpu,
    needs_a_gpu,
    needs_the_extra,
    simulated_card,
)
from tests.support.reference import textbook_case

on_any_card = pytest.mark.usefixtures("any_card")
TOLERANCE = {"double": 1e-12, "single": 2e-5}


def kernel_of(program, precision="double"):
    from qiskit_qnn.backends.native.cuda.kernel import CudaKernel, SingleCudaKernel

    return (CudaKernel if precision == "double" else SingleCudaKernel).of(program)


def results(kernel, program, rows, keeps=True):
    """The values, and the derivatives that are needed, for the same numbers every time."""
    rng = np.random.default_rng(0)
    angles = rng.uniform(-4, 4, (rows, program.n_columns))
    states = angles[:, program.n_slots :]
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    values, kept = kernel.forward(angles, rows * keeps)
    cotangents = rng.normal(size=values.shape)
    derivatives = kernel.backward(angles, cotangents, kept)
    assert np.isfinite(derivatives).all()
    end = program.n_columns if program.differentiates_state else 0
    return np.hstack([values, derivatives[:, [*program.trainable, *range(program.n_slots, end)]]])


def assert_agrees(program, rows=1, precision="double", keeps=True):
    found = results(kernel_of(program, precision), program, rows, keeps)
    expected = results(CpuKernel.of(program), program, rows)
    assert_allclose(found, expected, atol=TOLERANCE[precision])


def entangled(n_qubits, n_layers=2):
    """A program that uses its whole state, with terms of every letter."""
    terms = random_terms(np.random.default_rng(n_qubits), n_qubits, 3, "IXYZ")
    return layered(n_qubits, n_layers, [*terms, "Z" * n_qubits])


def binned(program, qubits, bins):
    terms = tuple("I" * q + "Z" + "I" * (program.n_qubits - 1 - q) for q in qubits)
    return replace(program, terms=terms, bins=bins)


@on_any_card
@pytest.mark.parametrize(("n_qubits", "rows"), [(1, 1), (2, 0), (3, 3), (5, 2), (7, 1)])
def test_any_gates_and_terms(n_qubits, rows):
    assert_agrees(random_program(np.random.default_rng(n_qubits), n_qubits, 40, "IXYZ"), rows)


@on_any_card
@pytest.mark.parametrize(("precision", "keeps"), [("double", False), ("single", True)])
def test_a_state_of_many_blocks(precision, keeps):
    assert_agrees(entangled(6), 2, precision, keeps)


@on_any_card
@pytest.mark.parametrize("trainable", [(), (14,), (23,)])
def test_only_some_slots_are_trainable(trainable):
    assert_agrees(replace(entangled(6), trainable=trainable))


@on_any_card
def test_a_program_without_angles():
    assert_agrees(build(2, [Entangler("cx", 0, 1)], ["ZZ", "XI"]), rows=2)


@on_any_card
@pytest.mark.parametrize(
    ("n_qubits", "read", "bins", "keeps"),
    [(2, [1, 0], Bins(4), True), (6, [4, 1, 2], Bins(4, (0, 3, 1, 0, 0, 1, 3, 3)), False)],
)
def test_bins(n_qubits, read, bins, keeps):
    assert_agrees(binned(entangled(n_qubits), read, bins), rows=2, keeps=keeps)


@on_any_card
@pytest.mark.parametrize(("n_qubits", "loaded", "n_layers"), [(3, 2, 1), (6, 6, 1), (6, 6, 0)])
def test_a_loaded_state_and_its_derivatives(n_qubits, loaded, n_layers):
    program = replace(entangled(n_qubits, n_layers), loaded=loaded, differentiates_state=True)
    assert_agrees(program)
    assert_agrees(binned(program, [0, 2], Bins(3)))


@on_any_card
def test_kept_states_serve_again_and_for_the_first_rows():
    program = entangled(6, 1)
    kernel, angles = kernel_of(program), np.random.default_rng(0).normal(size=(2, program.n_slots))
    values, kept = kernel.forward(angles, 1)
    first, *others = (kernel.backward(angles[:1], values[:1], k) for k in (kept, kept, None))
    assert_array_equal(others, [first, first])


@needs_the_extra
def test_rows_are_chunked_to_the_memory_and_blocks_are_shared(monkeypatch):
    with simulated_card(monkeypatch, n_bytes=1) as cupy:
        monkeypatch.setattr("qiskit_qnn.backends.native.cuda.kernel._MOST_SHARE_BITS", 1)
        program = entangled(7, 1)
        assert_agrees(program, rows=1)
        for_one_row = cupy.launches
        assert_agrees(program, rows=2)
    assert cupy.launches == 3 * for_one_row


@needs_the_extra
def test_a_long_sum_is_made_in_pieces(monkeypatch):
    from qiskit_qnn.backends.native.cuda import sums

    monkeypatch.setattr(sums, "_LONGEST", 3)
    rng = np.random.default_rng(0)
    targets, left = rng.choice([1, 1, 1, 3], 40), rng.integers(5, size=40)
    numbers = rng.normal(size=5)
    with simulated_card(monkeypatch):
        gpu = card.current_card()
        found = gpu.download(sums.Sums(5, targets, left)(gpu, gpu.upload(numbers[None])))
    assert_allclose(found[0], np.bincount(targets, numbers[left], 5))


@pytest.mark.parametrize("shape", [tables.Shape(), tables.Shape(low_bits=2, bank_bits=5)])
@pytest.mark.parametrize("n_qubits", [4, 10, 14, 32])
def test_at_real_sizes_threads_cover_a_block_once_and_share_no_bank(n_qubits, shape):
    block_bits = shape.block_bits - shape.low_bits * (n_qubits > shape.block_bits)
    written = tables.write_tables(make_schedule(entangled(n_qubits, 3), block_bits), shape)
    for pass_ in written.passes:
        assert len(np.unique(pass_.places)) == len(pass_.places) <= 1 << shape.block_bits
        for record, starts in zip(*(t[pass_.first : pass_.end] for t in written[1:3]), strict=True):
            starts = starts[starts != tables.IDLE] >> 2
            visited = (starts[:, None] ^ record[tables.STEPS :][: record[tables.N_STEPS]]).ravel()
            if record[tables.KIND] == GATE:
                visited = np.append(visited, visited ^ record[tables.PARTNER])
            assert_array_equal(np.sort(visited), np.arange(len(visited)))
            if len(visited) == 1 << shape.block_bits:
                banks = starts.reshape(-1, 1 << shape.bank_bits) % (1 << shape.bank_bits)
                assert (np.sort(banks) == np.arange(1 << shape.bank_bits)).all()


@needs_the_extra
def test_thirty_qubits_train_on_80_gb_and_more_are_refused(monkeypatch):
    allocated = []
    with fake_card(monkeypatch, run=None, n_bytes=80 * 10**9) as cupy:
        with pytest.raises(TooWideError, match=r"32 qubits on 'gpu' needs 128 GiB.*GPU's"):
            textbook_case(32, 5).qnn("gpu")
        textbook_case(30, 5).qnn("gpu")

        def allocate(shape, dtype=float):
            allocated.append(array := np.broadcast_to(np.zeros((), dtype), shape))
            return array

        cupy.empty = cupy.zeros = allocate
        monkeypatch.setattr(card.Card, "launch", lambda *_, **__: None)
        monkeypatch.setattr("qiskit_qnn.backends.native.cuda.kernel._total", lambda sums: sums)
        program = entangled(30, 5)
        given = np.zeros((1, program.n_slots)), np.zeros((1, program.n_values))
        kernel_of(program).backward_on(card.current_card(), *given, None)
    assert 32 * 2**30 < sum(array.nbytes for array in allocated) < 36 * 2**30


@needs_the_extra
@pytest.mark.slow
@pytest.mark.parametrize(("precision", "capability"), [("double", (9, 0)), ("single", (7, 5))])
def test_every_kernel_compiles_for_the_arguments_that_it_gets(monkeypatch, precision, capability):
    compiled = {}

    def compile_kernel(kernel, dtypes, _):
        compiled[kernel] = card.compile_kernel(kernel, dtypes, capability)
        return compiled[kernel][0]

    def check_launch(ptx, grid, block, arguments):
        assert re.findall(r"\.param \.(\w+) .*kernel_param", ptx) == ["u64"] * len(arguments)
        assert block[0] <= int(re.search(r"\.maxntid (\d+)", ptx)[1])

    monkeypatch.setattr(card, "_cached_cubin", compile_kernel)
    with fake_card(monkeypatch, check_launch):
        program = binned(entangled(11), [0, 1], Bins(3))
        kernel, angles = kernel_of(program, precision), np.zeros((1, program.n_slots))
        kernel.backward(angles, *kernel.forward(angles, 1))
    assert len(compiled) == 7
    for kernel, (ptx, cubin) in compiled.items():
        assert cubin.startswith(b"\x7fELF")
        assert "atom." not in ptx and "red." not in ptx.replace("shared.", "")
        if kernel.__name__ == "run_pass":
            assert "shfl.sync.bfly" in ptx and ".local" not in ptx
            assert ("mul.f64" in ptx or "fma.rn.f64" in ptx) == (precision == "double")


@needs_the_extra
def test_machine_code_is_kept_for_later_processes(monkeypatch, tmp_path):
    from qiskit_qnn.backends.native.cuda import sweeps

    compiled = []
    monkeypatch.setattr(card, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(card, "compile_kernel", lambda *_: (compiled.append(1), b"code"))
    kernels = [sweeps.passes(np.float64, tables.Shape(), undoing) for undoing in (0, 1, 0)]
    paths = [card._cached_cubin(kernel, (None,), (9, 0)) for kernel in kernels]
    assert paths[0] == paths[2] != paths[1]
    assert len(compiled) == 2


@needs_the_extra
def test_a_numpy_integer_is_compiled_as_a_number_and_not_as_an_array(monkeypatch):
    launched = []
    monkeypatch.setattr(card, "_cached_cubin", lambda kernel, dtypes, capability: dtypes)
    with fake_card(monkeypatch, lambda dtypes, *rest: launched.append((dtypes, rest[-1][:2]))):
        gpu = card.current_card()
        gpu.launch(None, 1, 2, np.int32(3), gpu.upload(np.zeros(1)))
    assert launched == [((None, None, np.float64), [2, 3])]


@needs_a_gpu
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(("n_qubits", "rows"), [(4, 1001), (8, 77), (10, 9), (14, 5), (23, 1)])
def test_real_sizes_on_a_gpu(n_qubits, rows, precision):
    program = entangled(n_qubits, 3)
    assert_agrees(program, rows, precision)
    assert_agrees(binned(program, range(0, n_qubits, 2), Bins(3)), rows, precision)
    first, again = (results(kernel_of(program, precision), program, rows) for _ in range(2))
    assert_array_equal(first, again)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ConfigError, match=r"pip install 'qiskit-qnn\[gpu\]'"):
        textbook_case(2, 1).qnn("gpu")


@needs_the_extra
def test_without_a_gpu_the_error_says_so():
    if has_gpu():
        pytest.skip("There is one.")
    with pytest.raises(ConfigError, match=r"no GPU.*install a driver"):
        textbook_case(2, 1).qnn("gpu")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"processor": "gpu"}, "'cpu' or 'cuda'"),
        ({"precision": "single"}, "needs processor = 'cuda'"),
        ({"processor": "cuda", "sampling": True}, "can't go with sampling"),
    ],
)
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        resolve_backend({"kind": "native", **keys})
