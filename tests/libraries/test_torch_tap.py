"""PyTorch's blocks as events, in RAM and on a card."""

import ctypes
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from support.figures import MiB
from support.machine import ROOT

import gpunb
from gpunb._api.current import session
from gpunb._core import native
from gpunb._ledger.probes import PoolProbe
from gpunb._record import places

pytestmark = pytest.mark.usefixtures("recording")


@pytest.fixture(scope="module", autouse=True)
def imported():
    global torch, nn, checkpoint
    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param):
        # On a card, each thread's first product makes a workspace.
        nn.Linear(8, 8)(torch.ones(8, 8, requires_grad=True)).sum().backward()
    return request.param


def named(device):
    return "host" if device == "cpu" else device


def block(mebibytes, device="cpu"):
    return torch.empty(mebibytes * MiB, dtype=torch.uint8, device=device)


def allocated(profile, device):
    """The MiB of each line that took any."""
    lines = (line for line in profile.lines if line.device == named(device))
    return {line.source: line.allocated // MiB for line in lines if line.allocated >= MiB}


def parts(profile, device):
    """In MiB. On a card, cuBLAS's workspaces are left out."""
    found = {part.name: part.bytes for part in profile.parts if part.device == named(device)}
    found["library caches"] = found.get("library caches", 0) - sum(
        each.size for each in session.live.native_holdings() if each.device == device
    )
    return {name: size // MiB for name, size in found.items() if size >= MiB}


def layers(device, count=2):
    """Each has 1 MiB of weights."""
    pairs = ((nn.Linear(512, 512, bias=False, device=device), nn.Tanh()) for _ in range(count))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def rows(mebibytes, device):
    return torch.ones(mebibytes * 512, 512, device=device)


def test_a_tensor_has_its_line_and_the_peak_is_exact(device):
    with gpunb.profile() as p:
        kept = torch.ones(MiB, device=device) * 2
    assert (p.rise(named(device)) // MiB, p.net(named(device)), p.bound(named(device))) == (
        8,
        4 * MiB,
        "exact",
    )
    assert allocated(p, device) == {"kept = torch.ones(MiB, device=device) * 2": 8}
    found = session.live.ledger.find_block(kept.data_ptr())
    assert (found.size, found.thread, found.phase) == (4 * MiB, threading.get_native_id(), "other")


def test_the_peak_is_joint_with_numpys_and_shared_memory_counts_once():
    with gpunb.profile() as p:
        block(6)
        array, tensor = np.empty(2 * MiB, "u1"), block(1)
        shared = torch.from_numpy(array), tensor.numpy(), np.from_dlpack(tensor), torch.from_dlpack(array)
    assert (p.rise("host"), p.net("host"), p.bound("host"), len(shared)) == (6 * MiB, 3 * MiB, "exact", 4)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_backward_pass_belongs_to_the_line_that_called_it(device, reentrant):
    def attend(q):
        return (q @ q.T).exp() @ q

    q = torch.zeros(1024, 8, device=device, requires_grad=True)
    out = attend(q) if reentrant is None else checkpoint(attend, q, use_reentrant=reentrant)
    with gpunb.profile() as p:
        out.sum().backward()
    assert allocated(p, device) == {"out.sum().backward()": 8 if reentrant is None else 16}


def test_what_a_hook_takes_during_the_backward_pass_has_the_hooks_line(device):
    def keep(gradient):
        kept.append(gradient.clone())

    kept, x = [], torch.ones(MiB, device=device, requires_grad=True)
    y = x.exp()
    y.register_hook(keep)
    with gpunb.profile() as p:
        y.square().sum().backward()
    assert allocated(p, device)["kept.append(gradient.clone())"] == 4


def test_compiled_code_belongs_to_the_line_that_ran_it_and_its_backward_pass_is_one():
    @torch.compile(backend="aot_eager")
    def compiled(x):
        y = x.exp()
        print(end="")  # breaks the graph
        return y.exp().sum()

    x = torch.ones(MiB, requires_grad=True)
    compiled(x).backward()
    with gpunb.profile() as p:
        loss = compiled(x)
        loss.backward()
    assert allocated(p, "cpu") == {"loss = compiled(x)": 8, "loss.backward()": 8}
    assert session.live.ledger.find_block(x.grad.data_ptr()).phase == "backward"


def test_each_threads_blocks_have_its_own_line():
    def work(size):
        together.wait()
        for _ in range(200):
            if size == 1:
                torch.ones(MiB, dtype=torch.uint8)
            else:
                torch.zeros(2 * MiB, dtype=torch.uint8)

    together = threading.Barrier(4)
    threads = [threading.Thread(target=work, args=(size,)) for size in (1, 2, 1, 2)]
    with gpunb.profile() as p:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert list(allocated(p, "cpu").values()) == [400, 800]


def test_code_that_has_died_leaves_no_line_to_the_next_at_its_address():
    for line in range(1, 40):
        with gpunb.profile() as p:
            exec(compile("\n" * (line - 1) + "torch.ones(9)", f"zoë_{line}_测😀.py", "exec"))
        assert [(each.file, each.line) for each in p.lines] == [(f"zoë_{line}_测😀.py", line)]


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_steps_peak_is_split_by_purpose_and_by_module(device, kind):
    model, batch = layers(device), rows(4, device)
    optimizer = getattr(torch.optim, kind)(model.parameters())
    for _ in range(2):
        with gpunb.profile() as p:
            model(batch).sum().backward()
            optimizer.step()
    state = {"optimiser state": 4} if kind == "Adam" else {}
    found = parts(p, device)
    assert found.pop("backward temporaries") in (8, 9)
    assert found == {"weights": 2, "gradients": 2, "activations": 4, "other": 4, **state}
    modules = {each.name: each.at_peak // MiB for each in p.modules if each.device == named(device)}
    assert (modules["0"], modules["1"]) == (4 if state else 2, 4)


def test_modules_of_one_name_in_several_models_stay_apart(monkeypatch):
    models = [nn.Sequential(nn.Linear(1024, 256 * mebibytes, bias=False)) for mebibytes in (3, 5, 7)]
    monkeypatch.setattr(sys.modules["__main__"], "teacher", models[0], raising=False)
    with gpunb.profile() as p:
        block(1)
    found = {each.at_peak / MiB: each.model for each in p.modules if each.name == "0"}
    assert (found[3], len({found[5], found[7]}), found[5][:10]) == ("teacher", 2, "Sequential")
    assert "teacher.0" in p._repr_html_()


def test_a_model_that_is_gone_by_the_end_is_still_split(device):
    def main():
        model = layers("cpu").to(device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        model(torch.ones(1, 512, device=device)).sum().backward()
        optimizer.step()

    with gpunb.profile() as p:
        main()
        gc.collect()
    found = parts(p, device)
    assert found.pop("optimiser state") >= 4
    assert found == {"weights": 2, "gradients": 2}


def test_the_gradients_of_logits_are_not_the_parameters(device):
    head = nn.Linear(8, 4096, bias=False, device=device).requires_grad_(False)
    model = nn.Sequential(nn.Linear(8, 8, device=device), head)
    x, labels = torch.ones(256, 8, device=device), torch.zeros(256, dtype=torch.long, device=device)
    with gpunb.profile() as p:
        nn.functional.cross_entropy(model(x), labels).backward()
    assert parts(p, device) == {"activations": 4, "backward temporaries": 8}


def test_autocasts_copies_of_the_weights_are_a_cache(device):
    model = layers(device, 8)
    with gpunb.profile() as p, torch.no_grad(), torch.autocast(torch.device(device).type):
        model(torch.ones(1, 512, device=device))
    assert parts(p, device) == {"weights": 8, "library caches": 4}
    assert "autocast's copies of the weights (4.0 MiB)" in repr(p)


def test_results_kept_from_inside_an_optimisers_closure_are_not_its_state(device):
    def closure():
        out = model(batch)
        kept.append(out.detach().softmax(-1))
        out.sum().backward()

    model, batch, kept = layers(device, 1), rows(1, device), []
    optimizer = torch.optim.SGD(model.parameters())
    with gpunb.profile() as p:
        for _ in range(6):
            optimizer.step(closure)
    found = parts(p, device)
    assert (found["kept results"], "optimiser state" in found) == (6, False)


@pytest.mark.parametrize("part", ["kept results", "activations"])
def test_outputs_that_pile_up_are_told_from_a_graph_that_spans_many_calls(device, part):
    model, batch = nn.Tanh(), rows(1, device).requires_grad_()
    with gpunb.profile() as p, torch.set_grad_enabled(part == "activations"):
        outputs = [model(batch) for _ in range(5)]
    assert parts(p, device) == {part: len(outputs), "other": 1}


def test_a_graph_through_a_shared_layer_is_activations_also_once_it_has_been_looked_at(device):
    model = nn.Sequential(*[nn.Tanh()] * 4)
    out = model(rows(1, device).requires_grad_()).exp().sum()
    gpunb.holders()
    with gpunb.profile() as p:
        block(1, device)
    assert (parts(p, device), out.ndim) == ({"activations": 5, "other": 2}, 0)


def test_a_generations_cache_is_called_that(device):
    import transformers

    config = transformers.GPT2Config(n_layer=8, n_embd=64, n_head=2, vocab_size=50, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    prompt = torch.zeros(64, 1, dtype=torch.long, device=device)
    with gpunb.profile() as p:
        model.generate(prompt, min_new_tokens=17, max_new_tokens=17, pad_token_id=0)
    assert parts(p, device) == {"weights": 1, "KV cache": 4}
    assert any(each.name == "transformer.h.0.attn" and each.at_peak >= MiB / 2 for each in p.modules)


def test_knowing_a_blocks_module_keeps_no_module_alive():
    model = layers("cpu")
    with gpunb.profile() as p, torch.no_grad():
        out = model(rows(1, "cpu"))
    assert p.modules
    gone, model = weakref.ref(model), None
    assert gone() is None
    assert session.live.ledger.find_block(out.data_ptr()).module


def test_one_limit_holds_numpy_and_pytorch_together():
    gpunb.set_limit("10MiB", "host")
    array, tensor = np.empty(4 * MiB, "u1"), block(4)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        block(3)
    with pytest.raises(MemoryError):
        np.empty(3 * MiB, "u1")
    with pytest.raises(MemoryError):
        array.resize(7 * MiB, refcheck=False)
    ledger = session.live.ledger
    assert [(each.pool.library, each.requested // MiB) for each in ledger.failures] == [
        ("torch", 3),
        ("numpy", 3),
        ("numpy", 7),
    ]
    assert {each.key for each in ledger.failures[0].blocks} == {array.ctypes.data, tensor.data_ptr()}
    assert ledger.find_block(array.ctypes.data).size == 4 * MiB
    block(2)
    gpunb.set_limit(None)
    block(20)


def test_threads_cannot_pass_the_limit_together():
    def work():
        for _ in range(300):
            try:
                torch.ones(MiB, dtype=torch.uint8)
            except RuntimeError:
                continue

    gpunb.set_limit("2.5MiB", "host")
    threads = [threading.Thread(target=work) for _ in range(8)]
    with gpunb.profile() as p:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert MiB <= p.peak("host") <= 2.5 * MiB
    block(2)


def test_a_failure_keeps_the_blocks_of_its_moment():
    model, batch = layers("cpu"), rows(2, "cpu")
    model(batch).sum().backward()
    gpunb.set_limit("11MiB", "host")
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        model(batch)
    gc.collect()
    failure = session.live.ledger.failures[-1]
    blocks = sorted(failure.blocks, key=lambda each: each.serial)
    uses = session.live.libraries["torch"].inspector.block_uses(blocks)
    assert (failure.phase, places.place_of(failure.site).source) == ("forward", "model(batch)")
    assert [(*uses[each.key][:2], each.outlived_backward, each.fate) for each in blocks] == [
        ("weights", "0", True, "alive"),
        ("weights", "2", True, "alive"),
        ("other", None, True, "alive"),
        ("gradients", "2", True, "alive"),
        ("gradients", "0", True, "alive"),
        ("activations", "1", False, "freed"),
        ("activations", "2", False, "freed"),
    ]


def test_a_trace_has_every_librarys_events_in_order():
    ledger = session.live.ledger
    with ledger.tracing() as outer:
        array = np.empty(10, "u1")
        with ledger.tracing() as inner:
            block(1)
        del array
    assert [(each.pool.library, each.size) for each in outer.events] == [
        ("numpy", 10),
        ("torch", MiB),
        ("torch", -MiB),
        ("numpy", -10),
    ]
    assert (inner.events, outer.is_complete) == (outer.events[1:3], True)


def test_pytorchs_profiler_still_sees_its_memory(device):
    with gpunb.profile() as p, torch.profiler.profile(profile_memory=True) as own:
        block(4, device)
    field = "cpu_memory_usage" if device == "cpu" else "device_memory_usage"
    assert max(getattr(event, field) for event in own.events()) == p.rise(named(device)) == 4 * MiB


def writable_pages_of(library):
    with open("/proc/self/maps") as maps:
        spans = [
            line.split()[0].split("-")
            for line in maps
            if " rw-p " in line and line.rstrip().endswith(library)
        ]
    return [
        (ctypes.c_uint64 * ((int(end, 16) - int(start, 16)) // 8)).from_address(int(start, 16))
        for start, end in spans
    ]


def slots_that_lead_to_gpunb():
    with open("/proc/self/maps") as maps:
        (code,) = [line.split()[0] for line in maps if " r-xp " in line and "/_core/native." in line]
    start, end = (int(each, 16) for each in code.split("-"))
    pages = writable_pages_of("/libc10.so")
    return [(page, index) for page in pages for index, word in enumerate(page) if start <= word < end]


def test_stopping_puts_the_slots_back():
    assert len(slots_that_lead_to_gpunb()) == 2
    gpunb.stop()
    assert slots_that_lead_to_gpunb() == []


def test_a_tool_that_takes_the_slots_makes_the_peak_a_bound_until_it_is_noticed():
    gpunb.stop()
    before = [list(page) for page in writable_pages_of("/libc10.so")]
    gpunb.start()
    with gpunb.profile() as displaced:
        for page, index in slots_that_lead_to_gpunb():
            page[index] = before[0][index]
        block(1)
    with gpunb.profile() as later:
        block(1)
    assert (displaced.bound("host"), later.bound("host"), later.rise("host")) == ("lower", "exact", MiB)


def test_a_card_gets_its_pool_with_its_first_event(tmp_path):
    """The library is built as conda builds its own: with no stubs for calls, and its slots read-only."""
    if torch.version.cuda:
        pytest.skip("this PyTorch has the real library, which the tests on a GPU cover")
    path, source = tmp_path / "libc10_cuda.so", ROOT / "tests/support/pretend_c10_cuda.c"
    flags = ["-shared", "-fPIC", "-fno-plt", "-Wl,-z,relro", f"-L{torch.__path__[0]}/lib", "-lc10"]
    subprocess.run(["cc", source, "-o", path, *flags], check=True)
    allocator, ledger = ctypes.CDLL(path), session.live.ledger
    ledger.make_unannounced_probe = lambda device: PoolProbe(device, "torch", "native")
    assert native.tap_torch_cards()
    with gpunb.profile() as p:
        allocator.change(1, 0x1000, 512, 1024 + 512, 4096)
        allocator.fail(1, 8192, 1536, 4096)
        allocator.change(1, 0x2000, -1024, 512, 4096)  # from before recording
    assert (p.peak(1), p.rise(1), p.net(1), p.bound(1)) == (1536, 512, -512, "exact")
    assert [line.source[:26] for line in p.lines] == ["allocator.change(1, 0x1000"]
    (failure,) = ledger.failures
    assert (failure.device, failure.requested, failure.pools[failure.pool][:2]) == (
        "cuda:1",
        8192,
        (1536, 2560),
    )
    assert "cuda:0" not in ledger.devices
    with gpunb.profile() as p:
        allocator.change(1, 0x3000, 512, 2048, 4096)  # PyTorch has counted more than it reported
    assert (p.peak(1), p.bound(1)) == (2048, "lower")


def test_a_process_exits_cleanly_while_numpy_allocates_without_the_gil():
    script = """
import threading, time, numpy, gpunb
gpunb.start()
def work():
    while True: numpy.fromstring("1 " * 20000, sep=" ")
for _ in range(4): threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
