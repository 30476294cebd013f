"""alpha A + beta B, on one task's rows.

A single call merges the rows and their values in one pass, after a count if there are several tasks. A plan merges
the patterns once, which leaves a byte for each entry of the result that says which operands store it. Its values then
follow those bytes, with no branch that the processor could guess wrong.

A row is never split, so one that holds most of the entries keeps one thread busy.
"""

from typing import Any

from plait._backends.threads.board import (
    BOTH,
    COUNT,
    END_ROW,
    ENTRIES,
    FIRST_ROW,
    LONGEST_ROW,
    START,
    START_IN_A,
    START_IN_B,
    TASK_LINE,
)
from plait._backends.threads.kernels.lanes import add, holds, kept_if, load_first, load_number, store, times, zeros
from plait._backends.threads.kernels.machine import at, either, keep_loops_plain
from plait._backends.threads.kernels.rows import first_row

_PAST_ALL = 2**63 - 1


def sum_pattern(jobs: Any, number: int, thread: int) -> None:
    """Counts the task's entries, or at the next stage writes their columns and sources."""
    keep_loops_plain()
    job = jobs[0]
    task = at(job.tasks, TASK_LINE * number)
    first = first_row(job.a_indptr, job.b_indptr, job.rows, number, job.task_count)
    last = first_row(job.a_indptr, job.b_indptr, job.rows, number + 1, job.task_count)
    place, longest = task[START], 0
    for row in range(first, last):
        i, a_end, j, b_end = job.a_indptr[row], job.a_indptr[row + 1], job.b_indptr[row], job.b_indptr[row + 1]
        before = place
        if job.stage == COUNT:
            place += a_end - i + b_end - j
            while j < b_end:  # each column of A is compared with the 16 of B that might hold it
                columns, j = load_first(at(job.b_indices, j), b_end - j, zeros(job.b_indices, 16)), j + 16
                highest = job.b_indices[j - 1] if j < b_end else _PAST_ALL
                while i < a_end and job.a_indices[i] <= highest:
                    place, i = place - holds(columns, job.a_indices[i]), i + 1
        else:
            while i < a_end or j < b_end:
                of_a, of_b = job.a_indices[i] if i < a_end else _PAST_ALL, job.b_indices[j] if j < b_end else _PAST_ALL
                job.indices[place], job.sources[place] = min(of_a, of_b), (of_a <= of_b) + 2 * (of_b <= of_a)
                i, j, place = i + (of_a <= of_b), j + (of_b <= of_a), place + 1
            job.indptr[row + 1] = place
        longest = max(longest, place - before)
    task[FIRST_ROW], task[END_ROW], task[ENTRIES], task[LONGEST_ROW] = first, last, place - task[START], longest
    task[START_IN_A], task[START_IN_B] = job.a_indptr[first], job.b_indptr[first]


def sum_values(jobs: Any, number: int, thread: int) -> None:
    """Writes the task's values, and unless they are known its columns too."""
    keep_loops_plain()
    job = jobs[0]
    task = at(job.tasks, TASK_LINE * number)
    place, i, j, alpha, beta = task[START], task[START_IN_A], task[START_IN_B], job.alpha_real, job.beta_real
    if job.stage != BOTH:
        a, b = at(job.a_values, i), at(job.b_values, j)
        for entry in range(place, place + task[ENTRIES]):
            source = 3 if job.are_equal else job.sources[entry]
            in_a, in_b = source & 1, source >> 1
            # An operand that lacks the entry may have no more values, so the other's is read in its place.
            first, second = load_number(either(in_a, a, b)), load_number(either(in_b, b, a))
            store(at(job.values, entry), add(kept_if(in_a, times(alpha, first)), kept_if(in_b, times(beta, second))))
            a, b = at(a, in_a), at(b, in_b)
        return

    a, b, longest = job.a_values, job.b_values, 0
    for row in range(task[FIRST_ROW], task[END_ROW]):
        a_end, b_end, before = job.a_indptr[row + 1], job.b_indptr[row + 1], place
        while i < a_end and j < b_end:
            of_a, of_b = job.a_indices[i], job.b_indices[j]
            if of_a == of_b:
                job.indices[place] = of_a
                store(
                    at(job.values, place), add(times(alpha, load_number(at(a, i))), times(beta, load_number(at(b, j))))
                )
                i, j = i + 1, j + 1
            elif of_a < of_b:
                job.indices[place] = of_a
                store(at(job.values, place), times(alpha, load_number(at(a, i))))
                i += 1
            else:
                job.indices[place] = of_b
                store(at(job.values, place), times(beta, load_number(at(b, j))))
                j += 1
            place += 1
        while i < a_end:
            job.indices[place] = job.a_indices[i]
            store(at(job.values, place), times(alpha, load_number(at(a, i))))
            i, place = i + 1, place + 1
        while j < b_end:
            job.indices[place] = job.b_indices[j]
            store(at(job.values, place), times(beta, load_number(at(b, j))))
            j, place = j + 1, place + 1
        job.indptr[row + 1], longest = place, max(longest, place - before)
    task[ENTRIES], task[LONGEST_ROW] = place - task[START], longest
