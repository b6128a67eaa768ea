"""``park`` and ``resume``, connected to this process's session."""

from gpunb._actions.parking.parker import Parker
from gpunb._api.current import session
from gpunb._reports.parking import Parking

_parker = Parker(session)


def park() -> Parking:
    """Release the caches, and move all else that this process has on its cards to RAM, until ``resume``.

    In a notebook the next cell resumes. In a script, any use of the GPU before ``resume`` waits for good.
    Raises ``ParkingError``, with nothing changed, if parking would not be safe.
    """
    return _parker.park()


def resume(*, wait: bool = False) -> Parking:
    """Move the process back onto its cards, at the same addresses.

    With too little room it stays parked, and raises ``ParkingError`` or, with ``wait``, waits for room.
    """
    return _parker.resume(wait)
