"""``Pool`` and ``use_pool``: gpunb's own pool, connected to this process's session."""

from gpunb._actions.placement import PoolPlacer
from gpunb._actions.supervisor import PoolSupervisor
from gpunb._api.current import session
from gpunb._devices.gate import gate
from gpunb._pool.pool import BasePool
from gpunb._reports.sizes import Limit


class Pool(BasePool):
    """A stream-ordered memory pool that is safe from any thread. ``use_pool`` puts one under a library.

    Args:
        device: ``"cuda:N"``, ``"pinned"`` or ``"host"``. By default the current card, or else the host.
        kind: ``"paged"``, ``"binned"``, ``"cuda"`` or ``"none"``. By default ``$GPUNB_POOL``, or else
            ``"paged"`` where the memory can be mapped and ``"binned"`` where it cannot.
        limit: The most that it may hold, as a size or a percentage of the device.
        managed: Hand out the card's managed memory.
        poison: Overwrite freed blocks with ``0xFF``, which reads as NaN or -1.
    """

    def __init__(
        self,
        device: object = None,
        kind: str | None = None,
        limit: Limit = None,
        *,
        managed: bool = False,
        poison: bool = False,
    ) -> None:
        super().__init__(_supervisor, device, kind, limit, managed, poison)


placer = PoolPlacer(session, Pool)
_supervisor = PoolSupervisor(session, placer.apply_limits)


def use_pool(
    kind: str | None = None,
    limit: Limit = None,
    device: object = None,
    *,
    managed: bool = False,
    poison: bool = False,
) -> Pool | None:
    """Put gpunb's pool under CuPy or, where there is no GPU, under NumPy. Older arrays stay valid.

    Calling it again with another ``limit`` changes the limit of the same pool.

    Args:
        kind: As for ``Pool``. ``"off"`` goes back to the library's own allocator.
        limit: The most that the pool may hold on each device, as a size or a percentage. By default,
            on a card, that of ``set_limit``.
        device: By default every card, and CuPy's pinned memory. ``"cuda:N"`` or ``"pinned"`` is that one
            alone, and ``"host"`` is NumPy.
        managed: Give CuPy managed memory.
        poison: Overwrite freed blocks, so that a use after free shows every time.

    Returns:
        The pool of that device, or of the current one. None for ``"off"``.
    """
    gate.refuse_if_parked()
    return placer.use(kind, limit, device, managed, poison)
