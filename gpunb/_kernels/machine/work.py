"""Counts a run's work: a measure of its time that is the same on every machine."""

import enum


class Cost(enum.Enum):
    """Nanoseconds on one core of a server, fitted to public kernels: once, and for each thread."""

    START = 4_000_000, 0.0
    #: Of making an argument up and copying it. The second figure is for each byte.
    ARRAY = 80_000, 0.7
    STEP = 2600, 0.3
    JUMP = 1000, 0.0
    CALL = 44_000, 0.0
    FORK = 80_000, 40.0
    MEETING = 170_000, 60.0
    #: Of an access to anything but a fixed place on the stack.
    ACCESS = 48_000, 12.0
    #: Of one that is out of bounds, or spans several arrays.
    STRAY_ACCESS = 90_000, 30.0
    #: Of comparing an access with earlier ones.
    HISTORY = 28_000, 6.0
    PRODUCT = 180_000, 100.0
    TAINT = 22_000, 10.0
    #: Of an atomic access once threads have fenced, and of asking what such accesses order.
    SIGNAL = 120_000, 20.0
    HANDOFF = 1_000_000, 450.0
    FILING = 65_000, 3.0
    RACE = 200_000, 110.0


class Work:
    def __init__(self) -> None:
        self.total = 0.0

    def add(self, cost: Cost, lanes: int, times: int = 1) -> None:
        once, each = cost._value_
        self.total += times * (once + each * lanes)
