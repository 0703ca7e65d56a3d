# Numba leaves its code generator untyped.
# mypy: allow-untyped-calls
"""What the kernels need of a processor and Numba doesn't offer: pointers, atomics and SIMD.

A pointer is free of an array's reference count and of its check for negative indices.

A ``Vector`` is LLVM's vector of doubles, which it maps to any processor. Vectors take ``+``, ``-``
and ``*``, with each other or with floats. ``Places`` are one index per lane into an array of
doubles, to which an offset is applied by XOR.

A ``Line`` is two vectors that fill a cache line: an amplitude's real and imaginary parts. It takes
the same operators with other lines, each in one instruction where the processor has AVX-512.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import boolean, float64, int64, types, void
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from qiskit_qnn.backends.native.jit import Builder, Value, inner, instruction

#: Doubles in a vector. An amplitude's real and imaginary vectors fill one cache line.
LANES = 4
#: Up to this angle, ``wrap`` takes off multiples of π without losing precision.
LARGE_ANGLE = 2.0**22

# What annotations in compiled code stand for.
Pointer = Any
Record = Any
Vector = Any
Line = Any
Places = tuple[int, int, int, int]


# Pointers and counters

_counter = types.CPointer(int64)
_ARRAY_DATA = 4  # After the owner, the parent, the item count and the item size.


@instruction(lambda array: types.CPointer(array.dtype)(array))
def pointer_to(builder: Builder, array: Value) -> Value:
    return builder.extract_value(array, _ARRAY_DATA)


@instruction(lambda pointer, _: pointer(pointer, int64))
def advance(builder: Builder, pointer: Value, items: Value) -> Value:
    return builder.gep(pointer, [items])


@instruction(lambda records, _: records.dtype(records, int64))
def record_at(builder: Builder, records: Value, index: Value) -> Value:
    return builder.gep(records, [index])


@instruction(lambda record, _: int64(record, int64))
def stride(builder: Builder, record: Value, count: Value) -> Value:
    """``record.strides[trailing_zeros(count)]``: what takes a walk to its next position."""
    strides = builder.bitcast(record, count.type.as_pointer())
    return builder.load(builder.gep(strides, [builder.cttz(count, cgutils.true_bit)]))


@instruction(int64(int64))
def bit_count(builder: Builder, bits: Value) -> Value:
    return builder.ctpop(bits)


@instruction(int64(_counter, int64))
def count_up(builder: Builder, counter: Value, step: Value) -> Value:
    """Add atomically and return the old value, so that each number goes to one thread."""
    return builder.atomic_rmw("add", counter, step, "acq_rel")


@instruction(int64(_counter))
def read_count(builder: Builder, counter: Value) -> Value:
    return builder.load_atomic(counter, "acquire", align=8)


@instruction(boolean(_counter, int64))
def claim_count(builder: Builder, counter: Value, seen: Value) -> Value:
    """Add 1 if the counter still is as ``seen``, and say whether it was."""
    exchange = builder.cmpxchg(counter, seen, builder.add(seen, seen.type(1)), "acq_rel", "acquire")
    return builder.extract_value(exchange, 1)


# Vectors

_DOUBLE, _INT, _LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_VECTOR, _PAIR = ir.VectorType(_DOUBLE, LANES), ir.VectorType(_DOUBLE, 2)
_LINE, _CACHE_LINE = ir.VectorType(_DOUBLE, 2 * LANES), 64


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LINE if numba_type == _line else _VECTOR)


_vector, _line = _VectorType(f"float64x{LANES}"), _VectorType(f"float64x{2 * LANES}")
_vectors = types.CPointer(_vector)
_doubles, _places = types.CPointer(float64), types.UniTuple(int64, LANES)


def _pack(builder: Builder, scalars: Sequence[Value]) -> Value:
    vector = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _LANE(index))
    return vector


def _widen(builder: Builder, value: Value) -> Value:
    return _pack(builder, [value] * LANES) if value.type == _DOUBLE else value


def _shuffle(builder: Builder, left: Value, right: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(left, right, ir.VectorType(_LANE, len(lanes))(list(lanes)))


def _call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    form = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, form, name), arguments)


def _any_lane(builder: Builder, truths: Value) -> Value:
    bits = builder.bitcast(truths, ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _addresses(builder: Builder, pointer: Value, places: Value, offset: Value) -> list[Value]:
    indices = (builder.xor(place, offset) for place in cgutils.unpack_tuple(builder, places))
    return [builder.gep(pointer, [index]) for index in indices]


def _pair_addresses(builder: Builder, doubles: Value, places: Value, offset: Value) -> list[Value]:
    return _addresses(builder, builder.bitcast(doubles, _PAIR.as_pointer()), places, offset)


def _define_operator(function: Callable[[Any, Any], Any], name: str) -> None:
    operands = [(_vector, _vector), (_vector, float64), (float64, _vector), (_line, _line)]

    @infer_global(function)
    class Typing(ConcreteTemplate):
        cases = tuple((_line if _line in pair else _vector)(*pair) for pair in operands)

    def lower(context: Any, builder: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        left, right = (_widen(builder, argument) for argument in arguments)
        # `contract` allows fused multiply-adds, and nothing else of fast math.
        return getattr(builder, name)(left, right, flags=["contract"])

    for pair in operands:
        lower_builtin(function, *pair)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@instruction(_vector(float64))
def splat(builder: Builder, number: Value) -> Value:
    """The same number in every lane."""
    return _widen(builder, number)


@instruction(_vector(float64, float64, float64, float64))
def pack(builder: Builder, a: Value, b: Value, c: Value, d: Value) -> Value:
    return _pack(builder, [a, b, c, d])


@instruction(float64(_vector, int64))
def lane(builder: Builder, vector: Value, index: Value) -> Value:
    return builder.extract_element(vector, index)


@instruction(_vector(_vector))
def rounded(builder: Builder, vector: Value) -> Value:
    return _call(builder, f"llvm.rint.v{LANES}f64", _VECTOR, vector)


@instruction(boolean(_vector, float64))
def any_above(builder: Builder, vector: Value, limit: Value) -> Value:
    return _any_lane(builder, builder.fcmp_ordered(">", vector, _widen(builder, limit)))


@instruction(boolean(_vector, _vector))
def differ(builder: Builder, left: Value, right: Value) -> Value:
    """Whether any lane differs. NaN differs from everything."""
    return _any_lane(builder, builder.fcmp_unordered("!=", left, right))


@instruction(_vector(_places, int64))
def signs(builder: Builder, places: Value, mask: Value) -> Value:
    """-1 in the lanes whose place has odd parity under the mask, and +1 in the others."""
    one = builder.bitcast(_DOUBLE(1), _INT)
    masked = (builder.and_(place, mask) for place in cgutils.unpack_tuple(builder, places))
    lanes = [builder.or_(builder.shl(builder.ctpop(bits), _INT(63)), one) for bits in masked]
    return builder.bitcast(_pack(builder, lanes), _VECTOR)


@instruction(_vectors(_doubles))
def as_vectors(builder: Builder, doubles: Value) -> Value:
    """The same memory as vectors, from the next cache line on."""
    address = builder.add(builder.ptrtoint(doubles, _INT), _INT(_CACHE_LINE - 1))
    return builder.inttoptr(builder.and_(address, _INT(-_CACHE_LINE)), _VECTOR.as_pointer())


@instruction(_vector(_doubles, _places))
def gather(builder: Builder, doubles: Value, places: Value) -> Value:
    addresses = _addresses(builder, doubles, places, _INT(0))
    return _pack(builder, [builder.load(address) for address in addresses])


@instruction(void(_doubles, _places, int64, _vector))
def scatter_add(
    builder: Builder, doubles: Value, places: Value, offset: Value, vector: Value
) -> None:
    """Add the lanes in order, so that several may share a place."""
    for index, address in enumerate(_addresses(builder, doubles, places, offset)):
        addend = builder.extract_element(vector, _LANE(index))
        builder.store(builder.fadd(builder.load(address), addend), address)


@instruction(types.UniTuple(_vector, 2)(_doubles, _places, int64))
def gather_complex(builder: Builder, doubles: Value, places: Value, offset: Value) -> Value:
    """The real and imaginary parts of one complex number per lane."""
    addresses = _pair_addresses(builder, doubles, places, offset)
    a, b, c, d = (builder.load(address, align=8) for address in addresses)
    even, odd = _shuffle(builder, a, c, range(4)), _shuffle(builder, b, d, range(4))
    parts = [_shuffle(builder, even, odd, lanes) for lanes in ([0, 4, 2, 6], [1, 5, 3, 7])]
    return cgutils.pack_array(builder, parts)


@instruction(void(_doubles, _places, int64, _vector, _vector))
def scatter_complex(
    builder: Builder, doubles: Value, places: Value, offset: Value, real: Value, imaginary: Value
) -> None:
    for index, address in enumerate(_pair_addresses(builder, doubles, places, offset)):
        builder.store(_shuffle(builder, real, imaginary, [index, index + LANES]), address, align=8)


@instruction(void(_doubles, _places, int64))
def prefetch_complex(builder: Builder, doubles: Value, places: Value, offset: Value) -> None:
    to_read, to_keep, as_data = _LANE(0), _LANE(3), _LANE(1)
    for address in _pair_addresses(builder, doubles, places, offset):
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, to_keep, as_data)


# Lines

_FIRST_HALF, _SECOND_HALF = range(LANES), range(LANES, 2 * LANES)


@instruction(_line(_vectors, int64))
def line_at(builder: Builder, vectors: Value, index: Value) -> Value:
    """The two vectors from an even index on."""
    return builder.load(builder.bitcast(builder.gep(vectors, [index]), _LINE.as_pointer()))


@instruction(void(_vectors, int64, _line))
def set_line(builder: Builder, vectors: Value, index: Value, line: Value) -> None:
    builder.store(line, builder.bitcast(builder.gep(vectors, [index]), _LINE.as_pointer()))


@instruction(_line(_vector))
def twice(builder: Builder, vector: Value) -> Value:
    """The vector in both halves. Multiplying by this scales an amplitude."""
    return _shuffle(builder, vector, vector, range(2 * LANES))


@instruction(_line(_vector))
def plus_minus(builder: Builder, vector: Value) -> Value:
    """The vector and its negative. Times a ``swapped`` amplitude, this scales it by -i × vector."""
    return _shuffle(builder, vector, builder.fneg(vector), range(2 * LANES))


@instruction(_line(_line))
def swapped(builder: Builder, line: Value) -> Value:
    return _shuffle(builder, line, line, [*_SECOND_HALF, *_FIRST_HALF])


@instruction(_vector(_line))
def sum_of_halves(builder: Builder, line: Value) -> Value:
    return builder.fadd(*(_shuffle(builder, line, line, h) for h in (_FIRST_HALF, _SECOND_HALF)))


@instruction(_vector(_line))
def difference_of_halves(builder: Builder, line: Value) -> Value:
    return builder.fsub(*(_shuffle(builder, line, line, h) for h in (_FIRST_HALF, _SECOND_HALF)))


# Sines and cosines of vectors

# π in three parts. The first two have at most 30 bits, so their multiples are exact.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_MIDDLE = math.pi - _PI_HIGH
_PI_LOW = math.sin(math.pi)

# Taylor coefficients, highest first. On ±π/2 the next terms are below 2e-17.
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(10, -1, -1))
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))


@inner
def wrap(angle: Vector) -> tuple[Vector, Vector]:
    """The angle within ±π/2, and how many times π was taken off."""
    multiple = rounded(angle * (1 / math.pi))
    return angle - multiple * _PI_HIGH - multiple * _PI_MIDDLE - multiple * _PI_LOW, multiple


@inner
def cos_sin(wrapped: Vector) -> tuple[Vector, Vector]:
    """The cosine and sine of an angle within ±π/2, by Taylor series."""
    square = wrapped * wrapped
    cosine, sine = splat(_COSINE[0]), splat(_SINE[0])
    for k in range(1, len(_SINE)):
        cosine, sine = cosine * square + _COSINE[k], sine * square + _SINE[k]
    return cosine, sine * wrapped
