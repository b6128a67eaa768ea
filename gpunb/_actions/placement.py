"""``PoolPlacer``: which of gpunb's pools are under CuPy and NumPy just now."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from gpunb._core import native
from gpunb._devices import driver
from gpunb._libraries.limits import LimitSettings
from gpunb._pool import options
from gpunb._pool.pool import BasePool
from gpunb._record.session import Session
from gpunb._reports.devices import HOST, PINNED, cuda, display_order
from gpunb._reports.pool import Placement
from gpunb._reports.sizes import Limit, parse_limit
from gpunb._support import forks
from gpunb._support.interrupts import uninterrupted

if TYPE_CHECKING:
    from gpunb._libraries.cupy.pool_hooks import CupyHooks

OFF = "off"

_EVERY_CARD = "cuda"
_Pool = TypeVar("_Pool", bound=BasePool)


class _Recipe(NamedTuple):
    kind: str | None
    limit: Limit = None
    managed: bool = False
    poison: bool = False


class _Choices(Generic[_Pool]):
    """What one call of ``use`` leaves in force. A pool is made when its device is first used."""

    def __init__(self, recipes: dict[str, _Recipe | None], make_pool: Callable[..., _Pool]) -> None:
        #: By device, and under `_EVERY_CARD`. None exempts a card from that.
        self.recipes = recipes
        self.pools: dict[str, _Pool] = {}
        #: The pool that each device had before, until it gets its next.
        self.replaced: weakref.WeakValueDictionary[str, _Pool] = weakref.WeakValueDictionary()
        self._make_pool = make_pool
        self._lock = threading.RLock()

    def recipe(self, device: str) -> _Recipe | None:
        is_card = device not in (HOST, PINNED)
        return self.recipes.get(device, self.recipes.get(_EVERY_CARD) if is_card else None)

    def pool(self, device: str) -> _Pool:
        if pool := self.pools.get(device):
            return pool
        with self._lock:
            if device not in self.pools:
                kind, limit, managed, poison = self.recipe(device) or _Recipe(None)
                self.pools[device] = self._make_pool(device, kind, limit, managed=managed, poison=poison)
                if earlier := self.replaced.pop(device, None):
                    self.pools[device]._replace(earlier)
            return self.pools[device]

    def pool_on_card(self, card: int) -> _Pool | None:
        return self.pool(cuda(card)) if self.recipe(cuda(card)) else None


class PoolPlacer(Generic[_Pool]):
    def __init__(self, session: Session, make_pool: Callable[..., _Pool]) -> None:
        self._session, self._make_pool = session, make_pool
        self._choices = _Choices({}, make_pool)
        self._renew_lock()
        forks.reset_in_child(self._renew_lock)

    def use(
        self, kind: str | None, limit: Limit, device: object, managed: bool, poison: bool
    ) -> _Pool | None:
        """The work of ``gpunb.use_pool``."""
        name, managed = options.read_device(device, managed)
        with self._lock:
            if isinstance(kind, str) and kind.strip().lower() == OFF:
                if limit is not None or managed or poison:
                    raise ValueError("'off' takes a device and nothing else")
                self._switch(self._without(name))
                return None
            if name is None and not managed and not (_has_cupy() and driver.has_gpu()):
                name = HOST
            target = options.find_target(name, managed)
            if target.device != HOST and not _has_cupy():
                raise ValueError(f"a pool on {target.device} goes under CuPy, which is not installed")
            # Errors come now, before anything has changed.
            recipe = _Recipe(options.choose_kind(kind, target), limit, managed, poison)
            parse_limit(limit, target.total)
            recipes = dict(self._choices.recipes)
            has_only_a_limit = limit is not None and not (kind or managed or poison)
            if has_only_a_limit and (current := self._choices.recipe(name or _EVERY_CARD)):
                recipe = current._replace(limit=limit)
            elif limit is None and target.memory in ("device", "managed") and self._session.live:
                recipe = recipe._replace(limit=self._session.live.limits.setting(target.device))
            if name is None:
                recipes = {HOST: recipes[HOST]} if HOST in recipes else {}
                recipes[PINNED] = _Recipe("none" if recipe.kind == "none" else "binned", poison=recipe.poison)
            recipes[name or _EVERY_CARD] = recipe
            return self._switch(recipes, target.device)

    def apply_limits(self, limits: LimitSettings) -> list[BasePool]:
        """Give the pools these limits, those of cards not yet used included. Returns those in use."""
        with self._lock:
            choices = self._choices
            cards = map(cuda, range(driver.start() if _EVERY_CARD in choices.recipes else 0))
            devices = [each for each in {*choices.recipes, *cards} - {_EVERY_CARD} if limits.covers(each)]
            for device in devices:
                if recipe := choices.recipe(device):
                    choices.recipes[device] = recipe._replace(limit=limits.setting(device))
            pools: list[BasePool] = [
                pool for device, pool in choices.pools.copy().items() if device in devices
            ]
            for pool in pools:
                pool.limit = limits.setting(pool.device)
            return pools

    def describe(self) -> Placement:
        choices = self._choices
        return Placement(
            tuple(choices.pools[device].usage() for device in sorted(choices.pools, key=display_order)),
            on_every_card=_EVERY_CARD in choices.recipes and driver.start() > 1,
        )

    def _without(self, device: str | None) -> dict[str, _Recipe | None]:
        if device is None:
            return {}
        recipes = {each: recipe for each, recipe in self._choices.recipes.items() if each != device}
        return (
            recipes | {device: None} if _EVERY_CARD in recipes and device not in (HOST, PINNED) else recipes
        )

    @uninterrupted()
    def _switch(self, recipes: dict[str, _Recipe | None], wanted: str | None = None) -> _Pool | None:
        old, new = self._choices, _Choices(recipes, self._make_pool)
        involves_cupy = any(device != HOST for device in old.recipes | recipes)
        if involves_cupy:
            self._cupy_hooks.check_can_change()
        leaving = {}
        for device, pool in old.pools.copy().items():
            before, after = old.recipe(device), new.recipe(device)
            if before and after and before._replace(limit=None) == after._replace(limit=None):
                new.pools[device] = pool
                if after is not before:
                    pool.limit = after.limit
            else:
                leaving[device] = pool
        new.replaced.update({**old.replaced, **leaving})
        result = new.pool(wanted) if wanted else None

        if new.pools.get(HOST) is not old.pools.get(HOST):
            native.put_under_numpy(new.pools.get(HOST))
        if any(recipe for device, recipe in recipes.items() if device != HOST):
            pinned = functools.partial(new.pool, PINNED) if PINNED in recipes else None
            self._cupy_hooks.install(new.pool_on_card, pinned)
        elif involves_cupy:
            self._cupy_hooks.remove()
        self._choices = new

        # Nothing will draw on these caches now. A lost context must not stop the switch.
        with contextlib.suppress(RuntimeError):
            for pool in leaving.values():
                pool._is_retired = True
                pool.trim()
            if result is not None and wanted != HOST and result is not old.pools.get(result.device):
                with self._session.borrowed() as recorder:
                    recorder.release_caches(result.device.__eq__, only="cupy")
        if result is not None:
            result._share_limit()
        return result

    @functools.cached_property
    def _cupy_hooks(self) -> CupyHooks:
        # CuPy joins the recording as it is imported, which must not be from within its own package here.
        importlib.import_module("cupy")
        from gpunb._libraries.cupy.pool_hooks import CupyHooks

        return CupyHooks()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None
