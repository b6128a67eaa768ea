"""JAX: its real arrays and errors on the CPU, and its pool on a pretend card."""

import pytest
from support import pretend_jax
from support.figures import GiB, MiB

import gpunb


def step(card, size):
    with gpunb.profile() as p:
        card.allocate(size)
    return p.rise(0), p.bound(0)


def test_on_the_cpu_looking_starts_no_back_end_and_who_names_its_arrays(isolated):
    import jax

    gpunb.start()
    repr((gpunb.status(), gpunb.holders(), gpunb.collect()))
    assert not jax._src.xla_bridge._backends
    array = jax.device_put(jax.numpy.ones(MiB), jax.devices("cpu")[0]).block_until_ready()
    assert {row.name: row.bytes for row in gpunb.holders()}["array"] == array.nbytes
    assert gpunb.status().notes == ()


def test_a_smaller_step_is_exact_and_jaxs_own_figures_stay_whole(machine, monkeypatch):
    card = pretend_jax.install(monkeypatch)
    for _ in range(2):
        gpunb.start()
        assert [step(card, size * MiB) for size in (800, 416)] == [(800 * MiB, "exact"), (416 * MiB, "exact")]
        gpunb.stop()
    own = card.memory_stats()
    assert (own["peak_bytes_in_use"], own["largest_alloc_size"], own["num_allocs"]) == (
        800 * MiB,
        800 * MiB,
        4,
    )

    gpunb.start()
    machine.allocate(0, card.counters["pool_bytes"], "device")
    with gpunb.profile() as p:
        card.load(128 * MiB)
        machine.cards[0].allocated += 128 * MiB
    assert "went to JAX's compiled functions" in repr(p)
    assert "Pass them in as arguments" in repr(p)


def test_a_step_rises_by_what_it_asked_for_whatever_block_was_free(machine, monkeypatch):
    def rise(*steps):
        with gpunb.profile() as p:
            for each in steps:
                card.run(*(size * MiB for size in each))
        return p.rise(0) / MiB

    card = pretend_jax.install(monkeypatch)
    gpunb.start()
    assert rise((16, 400, 112)) == 416
    assert card.memory_stats()["peak_bytes_in_use"] == 528 * MiB
    # Another function's larger need hides below the padded block.
    assert rise((0, 400, 112), (0, 450, 0), (0, 400, 112)) == 450
    # These blocks are too large to be padding, or may be outputs.
    assert [rise((0, 400, 128)), rise((0, 100, 100)), rise((120, 100, 0))] == [528, 200, 220]


def test_a_plugin_that_cannot_reset_says_so_once_and_gc_promises_nothing(machine, monkeypatch):
    import jax

    card = pretend_jax.install(monkeypatch, can_reset=False)
    card.counters["bytes_limit"] = 2 * GiB
    with pytest.warns(RuntimeWarning, match="cannot reset its peak") as warned:
        gpunb.start()
        assert [step(card, size) for size in (1500 * MiB, GiB)] == [(1500 * MiB, "exact"), (0, "lower")]
    assert len(warned) == 1
    assert "Upgrade JAX" in repr(gpunb.doctor())
    try:
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00GiB."
        )
    except RuntimeError:
        report = gpunb.last_oom()
    assert (report.requested, report.cause, report.preallocated) == (GiB, "limit", 0)
    assert "%gpumem gc" not in repr(report)
    assert "%gpumem map" not in repr(report)
    assert gpunb.collect(dry_run=True).devices[0].would_free == 0


def test_an_allocator_without_counters_gets_a_word(machine, monkeypatch):
    pretend_jax.install(monkeypatch, has_counters=False)
    with pytest.warns(RuntimeWarning, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        gpunb.start()
    assert "counts as outside pools" in gpunb.status().notes[0]


@pytest.mark.gpu
def test_real_steps_rise_as_xla_says_and_constants_are_named(isolated, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import numpy as np
    from jax import numpy as jnp

    gpunb.start()
    gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w).sum()))
    w, peaks = jnp.ones((2048, 2048)), []
    for x in jax.block_until_ready([jnp.ones((rows, 2048)) for rows in (32768, 16384)]):
        needs = gradient.lower(w, x).compile().memory_analysis()
        with gpunb.profile() as p:
            gradient(w, x).block_until_ready()
        assert p.rise(0) == pytest.approx(needs.temp_size_in_bytes + needs.output_size_in_bytes, rel=0.01)
        assert p.bound(0) == "exact"
        peaks.append(p.peak(0))
    assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] >= peaks[0] > peaks[1]
    table = np.random.default_rng(0).random(32 * MiB, "f4")
    lookup = jax.jit(lambda index: jnp.asarray(table)[index])
    with gpunb.profile() as p:
        lookup(np.arange(4)).block_until_ready()
    assert p.outside(0) == pytest.approx(table.nbytes, abs=8 * MiB)
    assert "JAX's compiled functions" in repr(p)
    with gpunb.profile() as p:
        jax.clear_caches()
    assert p.outside(0) <= -table.nbytes
