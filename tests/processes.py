import time

import psutil


def all_end(processes):
    """Whether they are gone, given time. A zombie holds nothing, once its other threads have ended too."""

    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while (left := [process for process in processes if running(process)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    for process in left:
        process.kill()
    return not left
