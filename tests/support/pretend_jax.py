"""A pretend card behind JAX's "cuda" back end, with an allocator's counters and a plugin's table."""

import ctypes
import mmap
from types import SimpleNamespace

_Function = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t))
_DEVICES = (ctypes.c_size_t * 1)(0xC0DE)
#: Where each figure is, in words, in what `PJRT_Device_MemoryStats` fills in.
_WORDS = {
    "bytes_in_use": 3,
    "peak_bytes_in_use": 4,
    "num_allocs": 6,
    "largest_alloc_size": 8,
    "pool_bytes": 20,
}


def install(monkeypatch, can_reset=True, has_counters=True):
    from jax._src import xla_bridge

    table = (ctypes.c_size_t * 143).from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
    table[0] = (143 if can_reset else 140) * 8
    stats, compiled = dict.fromkeys(_WORDS, 0), {}

    def read_stats(arguments):
        for name, word in _WORDS.items():
            arguments[word] = stats[name]

    def clear_stats(arguments):
        if (arguments[0], arguments[2]) == (24, _DEVICES[0]):
            stats.update(num_allocs=0, largest_alloc_size=0, peak_bytes_in_use=stats["bytes_in_use"])

    def list_devices(arguments):
        arguments[3], arguments[4] = ctypes.addressof(_DEVICES), 1

    def give_program(arguments):
        arguments[3] = arguments[2]

    def read_needs(arguments):
        arguments[5], arguments[7] = compiled[arguments[2]][:2]

    def execute(arguments):
        output, temporaries, padding = compiled[arguments[2]]
        card.allocate(output, keep=True)
        card.allocate(temporaries + padding)

    def call(position, subject):
        _Function(table[position])(arguments := (ctypes.c_size_t * 26)(201, 0, subject))
        return arguments

    entries = {39: read_stats, 56: give_program, 57: list_devices, 60: execute, 101: read_needs}
    entries |= {140: clear_stats, 45: lambda _: None, 55: lambda _: None}

    class Card:
        local_hardware_id = 0
        counters = stats
        functions = [_Function(lambda each, entry=entry: entry(each) or 0) for entry in entries.values()]  # noqa: RUF012
        executables = []  # noqa: RUF012

        def memory_stats(self):
            words = call(39, _DEVICES[0])
            return stats | {name: words[word] for name, word in _WORDS.items()} if has_counters else None

        def run(self, output, temporaries, padding):
            """Loads a function, runs it and unloads it. The next one has the same address."""
            compiled[1] = output, temporaries, padding
            call(60, 1)
            call(55, 1)

        def allocate(self, size, keep=False):
            high = stats["bytes_in_use"] + size
            for key, value in (
                ("peak_bytes_in_use", high),
                ("pool_bytes", high),
                ("largest_alloc_size", size),
            ):
                stats[key] = max(stats[key], value)
            stats["num_allocs"] += 1
            stats["bytes_in_use"] += size * keep

        def load(self, size):
            self.executables.append(
                SimpleNamespace(size_of_generated_code_in_bytes=lambda: size, local_devices=lambda: [self])
            )

    for position, function in zip(entries, Card.functions, strict=True):
        table[position] = ctypes.cast(function, ctypes.c_void_p).value
    card = Card()
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = wrap(("PyCapsule_New", ctypes.pythonapi))(table, b"pjrt_c_api", None)
    client = SimpleNamespace(local_devices=lambda: [card], live_executables=lambda: card.executables)
    monkeypatch.setattr(xla_bridge, "_backends", {"cuda": client})
    monkeypatch.setitem(xla_bridge._backend_factories, "cuda", SimpleNamespace(c_api=capsule))
    return card
