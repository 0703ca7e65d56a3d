# Numba leaves its code generator untyped.
# mypy: allow-untyped-calls
"""An explicit SIMD type for Numba: LLVM's vector of doubles, which it maps to any processor.

Vectors take ``+``, ``-`` and ``*``, with each other or with floats. ``Places`` are one index per
lane into an array of doubles, to which an offset is applied by XOR.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import boolean, float64, int64, types, void
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from qiskit_qnn.backends.native.jit import Builder, Value, instruction
from qiskit_qnn.backends.native.tables import LANES

# What annotations in compiled code stand for.
Vector = Any
Places = tuple[int, int, int, int]

_DOUBLE, _INT, _LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_VECTOR, _PAIR = ir.VectorType(_DOUBLE, LANES), ir.VectorType(_DOUBLE, 2)
_CACHE_LINE = 64


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType(f"float64x{LANES}")
_doubles, _places = types.CPointer(float64), types.UniTuple(int64, LANES)


def _pack(builder: Builder, scalars: Sequence[Value]) -> Value:
    vector = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), ir.Undefined)
    for index, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _LANE(index))
    return vector


def _widen(builder: Builder, value: Value) -> Value:
    return value if value.type == _VECTOR else _pack(builder, [value] * LANES)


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
    operands = [(_vector, _vector), (_vector, float64), (float64, _vector)]

    @infer_global(function)
    class Typing(ConcreteTemplate):
        cases = tuple(_vector(*pair) for pair in operands)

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


@instruction(types.CPointer(_vector)(_doubles))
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
