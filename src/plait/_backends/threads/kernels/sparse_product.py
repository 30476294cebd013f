"""alpha A B, on one task's rows, by Gustavson's method: each thread sums a row of the result in a dense array.

A column is new to a row if its mark is not that row's, on which no branch depends. The new ones are then sorted. In
stencils, and in meshes with several unknowns a node, a row's terms often lie just as those above it, or one column to
the right: such a row copies its columns, and needs neither marks nor sorting. The terms are added in the order of A's
entries, so neither the tasks nor the threads change a bit.

A thread that has done its share of terms skips the other tasks, so that Python sees Ctrl-C and can refuse a result
that grows too large. A row is never split, and scattered columns make it wait for memory.
"""

from typing import Any

from plait._backends.threads.board import (
    BOTH,
    COUNT,
    ENTRIES,
    LINE,
    LONGEST_ROW,
    MARKS_CLEARED,
    PATTERN,
    SAMPLE,
    STAGE_DONE,
    START,
    TASK_LINE,
    TERMS_DONE,
    VALUES,
)
from plait._backends.threads.kernels.lanes import kept_if, load_number, store, times
from plait._backends.threads.kernels.machine import at, call, inlined, keep_loops_plain, prefetch
from plait._backends.threads.kernels.rows import first_row

_ENTRIES_AHEAD = 8  # of A, whose rows of B are fetched early; twice as far for where those rows begin
_UNLIKE = 2  # the shift of a row that is no copy of the one above
_FOLLOWS, _DIFFERS = 1, 2  # what is known of a row of B: whether it lies one column to the right of the one above


def product_pattern(jobs: Any, number: int, thread: int) -> None:
    """Counts the entries of some or all of the task's rows, or at the next stage writes their columns."""
    keep_loops_plain()
    job = jobs[0]
    task, words = at(job.tasks, TASK_LINE * number), at(job.words, thread * job.part_of_words)
    if task[STAGE_DONE] == job.stage or words[TERMS_DONE] > job.terms_a_run:
        return
    marks, found = at(job.marks, thread * job.part), at(job.found, thread * job.part_of_found)
    _clear_once(marks, job.part, words)
    used, step = at(job.used, thread * job.part_of_words), max(job.row_step, 1) if job.stage == SAMPLE else 1
    first = first_row(job.a_indptr, job.a_indptr, job.rows, number, job.task_count)
    last = first_row(job.a_indptr, job.a_indptr, job.rows, number + 1, job.task_count)
    last_entry, place, count, longest, terms = job.a_indptr[job.rows] - 1, task[START], 0, 0, 0
    for row in range(first + -first % step, last, step):
        shift = _UNLIKE
        if row > first and step == 1:
            shift = _shift(job.a_indptr, job.a_indices, job.b_indptr, job.b_indices, job.known, row)
        if shift == _UNLIKE:
            count = 0
            for entry in range(job.a_indptr[row], job.a_indptr[row + 1]):
                prefetch(at(job.b_indptr, job.a_indices[min(entry + 2 * _ENTRIES_AHEAD, last_entry)]), 0)
                prefetch(at(job.b_indices, job.b_indptr[job.a_indices[min(entry + _ENTRIES_AHEAD, last_entry)]]), 0)
                start, end = job.b_indptr[job.a_indices[entry]], job.b_indptr[job.a_indices[entry] + 1]
                if job.stage == PATTERN:
                    for term in range(start, end):
                        found[count] = column = job.b_indices[term]
                        count, marks[column] = count + (marks[column] != 1 + row), 1 + row
                else:  # with marks that the next stage will not take for its own
                    for term in range(start, end):
                        column = job.b_indices[term]
                        count, marks[column] = count + (marks[column] != -1 - row), -1 - row
                terms += end - start
        if job.stage == PATTERN:
            if shift == _UNLIKE:
                call(job.sort, (found, count, at(job.indices, place), at(words, LINE), used))
            else:
                for entry in range(place, place + count):
                    job.indices[entry] = job.indices[entry - count] + shift
            job.indptr[row + 1] = place + count
        place, longest, terms = place + count, max(longest, count), terms + count
    task[ENTRIES], task[LONGEST_ROW], task[STAGE_DONE] = place - task[START], longest, job.stage
    words[TERMS_DONE] += terms


def product_values(jobs: Any, number: int, thread: int) -> None:
    """Writes the task's values, and unless they are known its columns too.

    With no count, one thread takes the tasks in order, and each begins where the last ended. If the room runs out,
    that task and all later ones stay undone.
    """
    keep_loops_plain()
    job = jobs[0]
    task, words = at(job.tasks, TASK_LINE * number), at(job.words, thread * job.part_of_words)
    if task[STAGE_DONE] == job.stage or words[TERMS_DONE] > job.terms_a_run:
        return
    if number and task[STAGE_DONE] < COUNT:
        before = at(task, -TASK_LINE)
        if before[STAGE_DONE] != BOTH:
            return
        task[START] = before[START] + before[ENTRIES]
    marks, found = at(job.marks, thread * job.part), at(job.found, thread * job.part_of_found)
    _clear_once(marks, job.part * (job.stage == BOTH), words)
    sums, used = at(job.sums, thread * job.part), at(job.used, thread * job.part_of_words)
    first = first_row(job.a_indptr, job.a_indptr, job.rows, number, job.task_count)
    last = first_row(job.a_indptr, job.a_indptr, job.rows, number + 1, job.task_count)
    last_entry, place, count, longest, terms = job.a_indptr[job.rows] - 1, task[START], 0, 0, 0
    for row in range(first, last):
        shift = _UNLIKE
        if job.stage == VALUES:
            count = job.indptr[row + 1] - place
            for entry in range(place, place + count):
                sums[job.indices[entry]] = 0
        elif row > first and place + count <= job.room:
            shift = _shift(job.a_indptr, job.a_indices, job.b_indptr, job.b_indices, job.known, row)
        is_known = job.stage == VALUES or shift != _UNLIKE
        if shift != _UNLIKE:
            for entry in range(place, place + count):
                job.indices[entry] = column = job.indices[entry - count] + shift
                sums[column] = 0
        count *= is_known

        for entry in range(job.a_indptr[row], job.a_indptr[row + 1]):
            if shift == _UNLIKE:
                prefetch(at(job.b_indptr, job.a_indices[min(entry + 2 * _ENTRIES_AHEAD, last_entry)]), 0)
                later = job.b_indptr[job.a_indices[min(entry + _ENTRIES_AHEAD, last_entry)]]
                prefetch(at(job.b_indices, later), 0)
                prefetch(at(job.b_values, later), 0)
                prefetch(at(job.b_values, later), 64)
            start, end = job.b_indptr[job.a_indices[entry]], job.b_indptr[job.a_indices[entry] + 1]
            factor, terms = job.a_values[entry], terms + end - start
            if is_known:
                for term in range(start, end):
                    sums[job.b_indices[term]] += factor * job.b_values[term]
                continue
            for term in range(start, end):
                found[count] = column = job.b_indices[term]
                is_old, marks[column] = marks[column] == 1 + row, 1 + row
                store(at(sums, column), kept_if(is_old, load_number(at(sums, column))))
                count += 1 - is_old
                sums[column] += factor * job.b_values[term]

        if not is_known:
            if place + count > job.room:
                return
            call(job.sort, (found, count, at(job.indices, place), at(words, LINE), used))
        for entry in range(place, place + count):
            store(at(job.values, entry), times(job.alpha_real, load_number(at(sums, job.indices[entry]))))
        place, longest = place + count, max(longest, count)
        if job.stage == BOTH:
            job.indptr[row + 1] = place
    task[ENTRIES], task[LONGEST_ROW], task[STAGE_DONE] = place - task[START], longest, job.stage
    words[TERMS_DONE] += terms


@inlined
def _clear_once(marks: Any, count: int, words: Any) -> None:
    """Each thread clears its own marks, since the caller would take as long for all of them as the product does."""
    if not words[MARKS_CLEARED]:
        words[MARKS_CLEARED] = 1
        for column in range(count):
            marks[column] = 0


@inlined
def _shift(a_indptr: Any, a_indices: Any, b_indptr: Any, b_indices: Any, known: Any, row: int) -> int:
    """Gives 0 or 1 if each of the row's terms lies that far to the right of its like in the row above."""
    start, end = a_indptr[row], a_indptr[row + 1]
    length = end - start
    if not length:
        return _UNLIKE
    shift = a_indices[start] - a_indices[a_indptr[row - 1]]
    if (length != start - a_indptr[row - 1]) | (shift >> 1 != 0):
        return _UNLIKE
    for entry in range(start, end):
        named = a_indices[entry]
        if named != a_indices[entry - length] + shift:
            return _UNLIKE
        if shift and known[named] != _FOLLOWS:  # threads that race here write the same
            term, after = b_indptr[named], b_indptr[named + 1]
            back = term - b_indptr[named - 1]
            if known[named] == _DIFFERS or back != after - term:
                return _UNLIKE
            while term < after and b_indices[term] == b_indices[term - back] + 1:
                term += 1
            known[named] = _FOLLOWS if term == after else _DIFFERS
            if term != after:
                return _UNLIKE
    return shift
