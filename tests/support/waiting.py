import time


def eventually(condition, seconds=90):
    """Whether it comes true in time. The pauses grow, as some conditions are costly to ask."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while not condition():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.1)
    return True
