"""``set_limit()``: the libraries' own limits, set together."""

from gpunb._devices import visible
from gpunb._devices.gate import gate
from gpunb._record.session import Session
from gpunb._reports.devices import PINNED, cuda, ordinal, parse_device
from gpunb._reports.limits import Limits
from gpunb._reports.sizes import Limit, parse_limit

_ANY_TOTAL = 2**40


def set_limit(session: Session, limit: Limit, device: object) -> Limits:
    gate.refuse_if_parked()
    # A bad value is refused before any library has been touched.
    is_lifted = parse_limit(limit, _ANY_TOTAL) is None
    name = None if device is None else parse_device(device)
    cards = [cuda(number) for number in range(len(visible.gpus()))]
    if name == PINNED:
        raise ValueError(
            "pinned memory has no limit; `%gpumem pool --device pinned --limit SIZE` gives CuPy's one"
        )
    if name and ordinal(name) is not None and name not in cards:
        raise ValueError(f"there is no {name}: CUDA sees {', '.join(cards) or 'no GPU'}")
    if not is_lifted and not name and not cards:
        raise ValueError("there is no GPU; for a limit in RAM, use `%gpumem limit SIZE --device host`")
    rows = session.start().set_limit(None if is_lifted else limit, name)
    setting = f"{limit} bytes" if not isinstance(limit, str) else limit.strip()
    return Limits(tuple(rows), None if is_lifted else setting)
