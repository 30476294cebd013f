"""Sorts the distinct columns of one row of a sparse product, with hardly a branch that depends on them.

A column's place is the count of those below it. A short row compares each with all others, in vector registers. A
long row sets a bit for each column, and counts the bits before it. A byte for each word says whether it has any, so
that 64 empty words are skipped at once.
"""

from typing import Any

from plait._backends.threads.kernels.lanes import count_below, largest, load, nonzero_bits, store, zeros
from plait._backends.threads.kernels.machine import at, count_bits, keep_loops_plain, lowest_bit

_MOST_COMPARED = 128  # columns, unless they lie so far apart that the bytes take longer to read


def sort(found: Any, count: int, ordered: Any, words: Any, used: Any) -> None:
    """`found` has room for 32 more. `words` has pairs: the bits, and the count before them. Bits and bytes stay 0."""
    keep_loops_plain()
    few, many = zeros(found, 16), zeros(found, 32)
    if count <= 16:
        store(at(found, count), largest(few))
        columns = load(found, few)
        for entry in range(count):
            ordered[count_below(columns, found[entry])] = found[entry]
        return
    low = high = found[0]
    for entry in range(count * (count > _MOST_COMPARED)):
        low, high = min(low, found[entry]), max(high, found[entry])
    if count <= _MOST_COMPARED or count * count < (high - low) >> 8:
        store(at(found, count), largest(many))
        for entry in range(count):
            place = start = 0
            while start < count:
                place, start = place + count_below(load(at(found, start), many), found[entry]), start + 32
            ordered[place] = found[entry]
        return

    for entry in range(count):
        word = found[entry] >> 6
        words[2 * word], used[word] = words[2 * word] | 1 << (found[entry] & 63), 1
    before = 0
    for group in range(low >> 12, (high >> 12) + 1):
        in_use = nonzero_bits(load(at(used, 64 * group), zeros(used, 64)))
        while in_use:
            word = 64 * group + lowest_bit(in_use)
            words[2 * word + 1], used[word] = before, 0
            before, in_use = before + count_bits(words[2 * word]), in_use & in_use - 1
    for entry in range(count):
        pair = at(words, 2 * (found[entry] >> 6))
        ordered[pair[1] + count_bits(pair[0] & (1 << (found[entry] & 63)) - 1)] = found[entry]
    for entry in range(count):
        words[2 * (found[entry] >> 6)] = 0
