"""The errors of ``park()`` and ``resume()``."""


class ParkingError(RuntimeError):
    """The process was not parked, or not resumed. The message says why, and how things stand."""


class NoRoomError(ParkingError):
    """A card has too little room to resume. The process is still parked, and can try again."""
