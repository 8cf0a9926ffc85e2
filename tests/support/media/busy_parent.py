"""Prints the id of a worker that is busy, and waits for it: python -m support.media.busy_parent"""

from glisk.utils.workers.pool import JobLimits, WorkerPool
from support import jobs

if __name__ == "__main__":
    with WorkerPool(1).stream(JobLimits("the input", 900, 1 << 30), jobs.report_and_sleep) as items:
        print(next(items), flush=True)
        next(items)
