"""The records in which a plan reaches the kernel. They are data, so one kernel runs any circuit."""

import numpy as np

#: Doubles in a vector. An amplitude's real and imaginary vectors fill one cache line.
LANES = 4
#: A block holds at most 2**BLOCK_BITS amplitudes per lane: 256 KiB with its adjoint.
BLOCK_BITS = 11

GATE, PHASE, TERM, OUTCOMES, BINS = range(5)
CONSTANT = -1

#: A turn is one rotation. The axes X, Y and Z are 0, 1 and 2, and the other two follow the turn's
#: own in cyclic order.
TURN = np.dtype(
    [("axis", "i8"), ("second_axis", "i8"), ("third_axis", "i8"), ("slot", "i8"), ("angle", "f8")]
)

# What `pointers.stride` reads. It must be a record's first field.
_STRIDES = "strides", "i8", (BLOCK_BITS + 1,)

#: Positions in a block count vectors: amplitude j is at 2j (real) and 2j + 1 (imaginary).
OPERATION = np.dtype(
    [
        _STRIDES,
        ("kind", "i8"),
        ("size", "i8"),  # the vectors in use from this operation on
        # The walk: `count` positions from 0, then as many from `odd` with the opposite sign.
        ("count", "i8"),
        ("halves", "i8"),
        ("odd", "i8"),
        ("partner", "i8"),  # XORed with a position, it gives the other one of the pair
        ("sign", "f8"),
        # Parities of a lane's origin that flip that sign, and the sign of a gate's Z.
        ("sign_mask", "i8"),
        ("z_mask", "i8"),
        ("first_turn", "i8"),
        ("end_turn", "i8"),
        ("column", "i8"),  # a term's in the output, or a phase's in the table of its run
        ("run", "i8"),  # how many phases in a row, this one among them, share one sweep
    ]
)

#: A pass applies some operations to the whole state, a block at a time.
PASS = np.dtype(
    [
        _STRIDES,
        ("first", "i8"),
        ("end", "i8"),
        ("first_undone", "i8"),  # nothing before this operation is trainable
        ("old_size", "i8"),  # a block's vectors before and after the pass
        ("size", "i8"),
        ("blocks", "i8"),
        ("block_mask", "i8"),  # the bits of a state index that number the blocks
        ("low_lane", "i8"),  # the two that number the lanes, or 0 where lanes are spare
        ("high_lane", "i8"),
    ]
)

# An operation's cell is its scratch vectors: its quaternion, three running sums and its half angle.
CELL, SUMS, HALF_ANGLE = 8, 4, 7
# And per turn: the latest half angle, that angle wrapped, its cosine and its sine.
TRIG = 4

# The counters that the threads of one call share.
TAKEN, FINISHED = range(2)
