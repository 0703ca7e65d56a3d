# mypy: allow-untyped-defs, allow-untyped-calls
"""An explicit SIMD type for Numba: LLVM's vector of doubles, which it maps to any processor.

Vectors take ``+``, ``-`` and ``*``, with each other or with floats. ``Places`` are one index per
lane into an array of doubles, to which an offset is applied by XOR.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from qiskit_qnn.backends.native.tables import LANES

# What annotations in compiled code stand for.
Vector = Any
Pointer = Any
Record = Any
Places = tuple[int, int, int, int]

_DOUBLE, _INT, _LANE = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_VECTOR, _PAIR = ir.VectorType(_DOUBLE, LANES), ir.VectorType(_DOUBLE, 2)
_CACHE_LINE = 64


class _VectorType(types.Type):
    def __init__(self):
        super().__init__(name=f"float64x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType()


def _pack(builder, scalars):
    vector = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _LANE(lane))
    return vector


def _widen(builder, value):
    return value if value.type == _VECTOR else _pack(builder, [value] * LANES)


def _shuffle(builder, left, right, lanes):
    return builder.shuffle_vector(left, right, ir.VectorType(_LANE, len(lanes))(list(lanes)))


def _call(builder, name, value):
    signature = ir.FunctionType(value.type, [value.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [value])


def _addresses(builder, pointer, places, offset):
    indices = (builder.xor(place, offset) for place in cgutils.unpack_tuple(builder, places))
    return [builder.gep(pointer, [index]) for index in indices]


def _define_operator(function, instruction):
    operands = [(_vector, _vector), (_vector, types.float64), (types.float64, _vector)]

    @infer_global(function)
    class Typing(ConcreteTemplate):
        cases = tuple(_vector(*pair) for pair in operands)

    def lower(context, builder, signature, arguments):
        left, right = (_widen(builder, argument) for argument in arguments)
        # `contract` allows fused multiply-adds, and nothing else of fast math.
        return getattr(builder, instruction)(left, right, flags=["contract"])

    for pair in operands:
        lower_builtin(function, *pair)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def splat(typing, value):
    """The same number in every lane."""
    return _vector(types.float64), lambda context, builder, _, args: _widen(builder, args[0])


@intrinsic
def pack(typing, a, b, c, d):
    return _vector(*[types.float64] * LANES), lambda context, builder, _, args: _pack(builder, args)


@intrinsic
def lane(typing, vector, index):
    def lower(context, builder, signature, arguments):
        return builder.extract_element(*arguments)

    return types.float64(_vector, types.int64), lower


@intrinsic
def rounded(typing, vector):
    def lower(context, builder, signature, arguments):
        return _call(builder, f"llvm.rint.v{LANES}f64", arguments[0])

    return _vector(_vector), lower


def _any_lane(builder, truths):
    bits = builder.bitcast(truths, ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@intrinsic
def any_above(typing, vector, limit):
    def lower(context, builder, signature, arguments):
        vector, limit = arguments
        return _any_lane(builder, builder.fcmp_ordered(">", vector, _widen(builder, limit)))

    return types.boolean(_vector, types.float64), lower


@intrinsic
def differ(typing, left, right):
    """Whether any lane differs. NaN differs from everything."""

    def lower(context, builder, signature, arguments):
        return _any_lane(builder, builder.fcmp_unordered("!=", *arguments))

    return types.boolean(_vector, _vector), lower


@intrinsic
def signs(typing, places, mask):
    """-1 in the lanes whose place has odd parity under the mask, and +1 in the others."""

    def lower(context, builder, signature, arguments):
        lanes = []
        for place in cgutils.unpack_tuple(builder, arguments[0]):
            count = builder.ctpop(builder.and_(place, arguments[1]))
            one = builder.bitcast(_DOUBLE(1), _INT)
            lanes.append(builder.or_(builder.shl(count, _INT(63)), one))
        return builder.bitcast(_pack(builder, lanes), _VECTOR)

    return _vector(places, types.int64), lower


@intrinsic
def gather(typing, doubles, places):
    def lower(context, builder, signature, arguments):
        return _pack(builder, [builder.load(a) for a in _addresses(builder, *arguments, _INT(0))])

    return _vector(doubles, places), lower


@intrinsic
def scatter_add(typing, doubles, places, offset, vector):
    """Add the lanes in order, so that several may share a place."""

    def lower(context, builder, signature, arguments):
        for index, address in enumerate(_addresses(builder, *arguments[:3])):
            addend = builder.extract_element(arguments[3], _LANE(index))
            builder.store(builder.fadd(builder.load(address), addend), address)

    return types.void(doubles, places, types.int64, _vector), lower


def _pair_addresses(builder, doubles, places, offset):
    return _addresses(builder, builder.bitcast(doubles, _PAIR.as_pointer()), places, offset)


@intrinsic
def gather_complex(typing, doubles, places, offset):
    """The real and imaginary parts of one complex number per lane."""

    def lower(context, builder, signature, arguments):
        a, b, c, d = (builder.load(at, align=8) for at in _pair_addresses(builder, *arguments))
        even, odd = _shuffle(builder, a, c, range(4)), _shuffle(builder, b, d, range(4))
        parts = [_shuffle(builder, even, odd, lanes) for lanes in ([0, 4, 2, 6], [1, 5, 3, 7])]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(_vector, 2)(doubles, places, types.int64), lower


@intrinsic
def scatter_complex(typing, doubles, places, offset, real, imaginary):
    def lower(context, builder, signature, arguments):
        for index, address in enumerate(_pair_addresses(builder, *arguments[:3])):
            pair = _shuffle(builder, *arguments[3:], [index, index + LANES])
            builder.store(pair, address, align=8)

    return types.void(doubles, places, types.int64, _vector, _vector), lower


@intrinsic
def prefetch_complex(typing, doubles, places, offset):
    def lower(context, builder, signature, arguments):
        form = ir.FunctionType(ir.VoidType(), [_PAIR.as_pointer(), _LANE, _LANE, _LANE])
        prefetch = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
        for address in _pair_addresses(builder, *arguments):
            builder.call(prefetch, [address, _LANE(0), _LANE(3), _LANE(1)])  # read, keep, data

    return types.void(doubles, places, types.int64), lower


@intrinsic
def pointer_to(typing, array):
    """An array's data, free of Numba's reference counts and its checks for negative indices."""

    def lower(context, builder, signature, arguments):
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), lower


@intrinsic
def as_vectors(typing, doubles):
    """The same memory as vectors, from the next cache line on."""

    def lower(context, builder, signature, arguments):
        address = builder.add(builder.ptrtoint(arguments[0], _INT), _INT(_CACHE_LINE - 1))
        return builder.inttoptr(builder.and_(address, _INT(-_CACHE_LINE)), _VECTOR.as_pointer())

    return types.CPointer(_vector)(doubles), lower


@intrinsic
def advance(typing, pointer, items):
    def lower(context, builder, signature, arguments):
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), lower


@intrinsic
def record_at(typing, records, index):
    def lower(context, builder, signature, arguments):
        return builder.gep(arguments[0], [arguments[1]])

    return records.dtype(records, types.int64), lower


@intrinsic
def stride(typing, record, count):
    """``record.strides[trailing_zeros(count)]``: what takes a walk to its next position."""

    def lower(context, builder, signature, arguments):
        field = cgutils.get_record_member(builder, arguments[0], record.offset("strides"), _INT)
        zeros = builder.cttz(arguments[1], cgutils.true_bit)
        return builder.load(builder.gep(field, [zeros]))

    return types.int64(record, types.int64), lower


@intrinsic
def bit_count(typing, bits):
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def count_up(typing, counter, step):
    """Add atomically and return the old value, so that each number goes to one thread."""

    def lower(context, builder, signature, arguments):
        return builder.atomic_rmw("add", *arguments, "acq_rel")

    return types.int64(counter, types.int64), lower


@intrinsic
def read_count(typing, counter):
    def lower(context, builder, signature, arguments):
        return builder.load_atomic(arguments[0], "acquire", align=8)

    return types.int64(counter), lower
