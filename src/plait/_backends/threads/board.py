"""The layout of the int64 arrays through which a caller leads the workers.

The board has a line for the job, and then one for each thread, of which the first is the caller. Lines do not share
a cache line, nor the pair of them that Intel's processors fetch together.
"""

LINE = 16

# In the job's line. The last two are the addresses of Python's functions for a lock, which need no GIL.
FUNCTION, JOB, THREADS, ACQUIRE, RELEASE = range(5)
# In a thread's line. It sleeps by taking its lock, which is held otherwise.
STATE, LOCK, NEXT_TASK, END_TASK = range(4)
# The states of a worker. It is AWAITED if the caller sleeps until it is done.
IDLE, ASLEEP, INVITED, WORKING, AWAITED, DISMISSED = range(6)

# A sum or a sparse product has a table with a line for each task. The kernels fill it, but for the result's start.
TASK_LINE = 8
FIRST_ROW, END_ROW, ENTRIES, LONGEST_ROW, START, START_IN_A, START_IN_B, STAGE_DONE = range(TASK_LINE)
# Their stages. A plan finds the pattern and later the values, and a single call both at once.
SAMPLE, COUNT, PATTERN, BOTH, VALUES = range(1, 6)
# In the first line of the words of each thread of a sparse product.
TERMS_DONE, MARKS_CLEARED = range(2)
