"""Sixteen threads allocate in a real kernel, while a seeded user does everything else at once.

`GPUNB_SOAK=100000000 pytest -s tests/soak` is the long form. `GPUNB_SOAK_SEED` picks another user.
"""

import os
import random
import time

import pytest
from support.figures import MiB

ALLOCATIONS = int(os.environ.get("GPUNB_SOAK", 1_000_000))
SEED = int(os.environ.get("GPUNB_SOAK_SEED", 0))


class User:
    def __init__(self, kernel):
        self.kernel, self.choose = kernel, random.Random(SEED)
        self.steps = [getattr(self, name) for name in vars(User) if name.startswith("do_")]

    def run(self, code):
        text = self.kernel.run(code).text
        assert "switched off" not in text and "Error in callback" not in text, text

    def take_every_step(self):
        for step in self.choose.sample(self.steps, len(self.steps)):
            step()

    def do_wait(self):
        self.run(f"workers.rush({ALLOCATIONS // 25})")

    def do_watch(self):
        self.run("if view: view.close()\nview = gpunb.watch()\ndisplay(view)")

    def do_ask(self):
        for command in self.choose.sample(["", "cells", "who", "leaks", "map", "gc", "save soak.gpunb"], 2):
            self.run(f"%gpumem {command}")

    def do_profile(self):
        self.run("%%gpumem\nwith gpunb.profile(): numpy.ones(1000)")

    def do_interrupt(self):
        asked = self.choose.choice(["pass", "gpunb.status()", "gpunb.cells()", "gpunb.watch().close()"])
        cell = f"%%gpumem\nprint(flush=True)\nwhile True:\n    with gpunb.profile(): {asked}"
        assert "KeyboardInterrupt" in self.kernel.interrupt(cell).text

    def do_fork(self):
        assert self.kernel.value("workers.fork()") == 0

    def do_reload(self):
        self.run("%unload_ext gpunb")
        self.run("%load_ext gpunb\nworkers.forget_older_arrays()")

    def do_change_pool(self):
        self.run(f"%gpumem pool {self.choose.choice(['paged', 'binned', 'off'])} --device host")

    def do_check(self):
        counters = self.kernel.value("workers.counters()")
        assert {"host", "cuda:0"} <= counters.keys()
        for device, (recorded, true, bound) in counters.items():
            assert (device, recorded, bound) == (device, true, "exact")

    def footprint(self):
        """With nothing left that is meant to grow: a history, a view, a pool's cache or the C heap's."""
        self.run("view = None\n%gpumem pool off --device host")
        self.kernel.run("1 / 0", fails=True)  # an interrupt's traceback holds what its frames held
        self.do_reload()
        self.run("from gpunb._devices import host\nhost.trim_heap()")
        time.sleep(0.3)
        return self.kernel.value("workers.footprint()")


@pytest.mark.timeout(600 + ALLOCATIONS // 20_000)
@pytest.mark.parametrize("cards", ["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def test_nothing_crashes_sticks_drifts_or_grows(cards, new_kernel):
    user = User(new_kernel())
    if cards == "pretend":
        user.run("from support import pretend\npretend.install();")
    user.run("%load_ext gpunb\nimport gpunb, numpy\nfrom soak import workers\nview = None")
    # Whatever is imported or cached on first use is, before the threads slow that down.
    user.run("gpunb.plot(); gpunb.holders(); gpunb.watch().close()\n%gpumem save soak.gpunb")
    user.run("workers.start(0.4)")
    footprints = []
    while len(footprints) < 3 or footprints[-1]["allocations"] < ALLOCATIONS:
        user.take_every_step()
        footprints.append(user.footprint())
        print(footprints[-1], flush=True)
    user.do_check()

    assert [each["kept"] for each in footprints] == [footprints[0]["kept"]] * len(footprints)
    middle, last = footprints[len(footprints) // 2], footprints[-1]
    assert last["malloced"] - middle["malloced"] < 8 * MiB
    assert last["resident"] - middle["resident"] < 48 * MiB
