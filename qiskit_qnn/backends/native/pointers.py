# Numba leaves its code generator untyped.
# mypy: allow-untyped-calls
"""Raw pointers, bit counts and atomic counters for compiled code.

A pointer is free of an array's reference count and of its check for negative indices.
"""

from typing import Any

from numba import boolean, int64, types
from numba.core import cgutils

from qiskit_qnn.backends.native.jit import Builder, Value, instruction

# What annotations in compiled code stand for.
Pointer = Any
Record = Any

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
