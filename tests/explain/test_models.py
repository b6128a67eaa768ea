"""What `holders()` says of PyTorch's models, graphs and caches, in a real kernel."""

import re

import pytest
from support.figures import MiB
from support.kernel import Kernel

SET_UP = """
import gc, gpunb, numpy as np, torch, torch.utils.checkpoint
from torch import nn
MiB = 2**20
def row(name): return next(h for h in gpunb.holders() if h.name == name and h.bytes >= MiB).to_dict()
def names(): return sorted(h.name for h in gpunb.holders() if h.bytes >= MiB and h.kind != 'cache')
def batch(): return torch.ones(512, 512)
def layers(): return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(512, 512, False), nn.ReLU())))
def used():
    gc.collect()
    return [sum(p.used for p in gpunb.status().pools if p.device == d) for d in ('host', 'cuda:0')]
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shared_kernel(request, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("models"), OMP_NUM_THREADS="1")
    kernel.run("%load_ext gpunb\nimport gc, torch; gc.collect(); gc.freeze()")  # for quicker walks
    if request.param == "cuda":
        kernel.run("torch.set_default_device('cuda')")
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run(f"%reset -f\n{SET_UP}")
    return shared_kernel


def freed_by(kernel, statement):
    kernel.run(f"before = used()\n{statement}")
    return kernel.value("max(old - new for old, new in zip(before, used()))")


def parts(row):
    return {part["name"]: part["bytes"] // MiB for part in row["parts"] if part["bytes"] >= MiB}


@pytest.mark.parametrize(
    ("code", "graphs"),
    [
        ("kept = net(batch()).sum()", 1),
        ("kept = (net(batch()) + layers()(batch())).sum()", 1),
        ("kept = batch()\nfor _ in range(5): kept = kept + net(kept)", 1),
        ("kept = 0\nfor _ in range(7): kept += net(batch()).mean() / 7", 7),
        ("kept = {n: net(batch()).sum() for n in range(6)}", 6),
        (
            "with torch.autocast(batch().device.type):\n    kept = sum(net(batch()).sum() for _ in range(4))",
            4,
        ),
        (
            "kept = sum(torch.utils.checkpoint.checkpoint(net, batch(), use_reentrant=False).sum() "
            "for _ in range(3))",
            3,
        ),
    ],
)
def test_the_passes_of_kept_graphs_are_counted_and_their_bytes_come_back(kernel, code, graphs):
    kernel.run(f"net = layers()\n{code}")
    row = kernel.value("row('kept')")
    assert (row["graphs"], row["role"], row["frees"]) == (graphs, "autograd graphs", row["bytes"])
    assert freed_by(kernel, row["deletion"]) == row["frees"] >= row["graph_bytes"] >= graphs * MiB


def test_a_graph_keeps_the_weights_but_is_not_charged_for_them(kernel):
    kernel.run("net = layers(); loss = net(batch()).sum()")
    net, loss = kernel.value("[row('net'), row('loss')]")
    assert (net["frees"], net["aliases"], net["alias_bytes"]) == (0, ["net", "loss"], 3 * MiB)
    assert (loss["graph_bytes"], freed_by(kernel, "del net")) == (4 * MiB, 0)


def test_the_lists_of_hooks_are_one_row_with_the_line_that_fills_them(kernel):
    kernel.run("""net = layers()
for layer in net[::2]:
    layer.seen = []
    layer.register_forward_hook(lambda module, inputs, output: module.seen.append(output))
del layer
for _ in range(5): net(batch())
""")
    assert kernel.value("names()") == ["net", "net.*.seen"]
    row = kernel.value("row('net.*.seen')")
    assert (row["inside"], row["arrays"], row["graphs"], row["filled_at"]["line"]) == ("net", 15, 5, 4)
    assert row["members"] == ["net[0].seen", "net[2].seen", "net[4].seen"]
    assert kernel.value(f"[len(each) for each in {row['expression']}]") == [5, 5, 5]
    assert freed_by(kernel, row["deletion"]) == row["frees"] == 30 * MiB


def test_an_attribute_and_a_hooks_closure_are_named_once_however_many_variables_lead_there(kernel):
    kernel.run("""class Net(nn.Module):
    def __init__(self):
        super().__init__(); self.body = layers(); self.outputs = []
    def forward(self, x):
        self.outputs.append(self.body(x).detach())
def spy(layer):
    seen = []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
holder = {'net': Net()}; net = holder['net']; spy(net.body[0])
for _ in range(5): net(batch())
""")
    hooks, outputs = kernel.value(
        "[h.to_dict() for h in sorted(gpunb.holders(), key=lambda h: h.name) if h.inside]"
    )
    assert (outputs["name"], outputs["filled_at"]["line"], hooks["filled_at"]["line"]) == (
        "net.outputs[:]",
        5,
        8,
    )
    for row in (outputs, hooks):
        assert freed_by(kernel, row["deletion"]) == row["frees"] == 5 * MiB


def test_a_healthy_model_is_one_row_split_by_purpose(kernel):
    kernel.run(
        "net = layers(); optimiser = torch.optim.Adam(net.parameters())\n"
        "net(batch()).sum().backward(); optimiser.step()"
    )
    assert kernel.value("names()") == ["net", "optimiser"]
    row = kernel.value("row('optimiser')")
    assert parts(row) == {"optimiser state": 6, "weights": 3, "gradients": 3}
    assert (row["frees"], row["alias_bytes"]) == (pytest.approx(6 * MiB, abs=4096), 6 * MiB)


def test_a_failure_deep_in_a_library_is_one_row_and_all_of_it_comes_back(kernel):
    kernel.run("block = nn.TransformerEncoderLayer(512, 4, 1024); block.linear2 = nn.Linear(3, 3)")
    kernel.run("block(torch.ones(512, 512))", fails=True)
    (row,) = kernel.value(
        "[h.to_dict() for h in gpunb.holders() if h.kind == 'traceback' and h.bytes >= MiB]"
    )
    assert (row["name"], row["graphs"]) == ("the last traceback: library code", 1)
    kernel.run("%gpumem gc")  # cuBLAS's workspace
    assert freed_by(kernel, "gpunb.collect(hidden=True);") == row["frees"] > 8 * MiB


@pytest.mark.parametrize(
    "code",
    [
        "x = torch.from_numpy(np.ones(4 * MiB, 'u1'))",
        "x = torch.from_numpy(np.ones(4 * MiB, 'u1')[9:])",
        "x = torch.ones(MiB, device='cpu').numpy()",
        "x = np.from_dlpack(torch.ones(MiB, device='cpu'))",
        "x = torch.ones(MiB // 3 + 1).to_sparse()",
    ],
)
def test_memory_that_libraries_share_counts_once_and_goes_with_its_last_holder(kernel, code):
    kernel.run(code)
    row = kernel.value("row('x')")
    assert [each // MiB for each in (row["bytes"], row["frees"], freed_by(kernel, "del x"))] == [4, 4, 4]


def test_deleting_a_tensor_from_before_recording_counts(kernel):
    kernel.run("%unload_ext gpunb\nold = torch.ones(16 * MiB, device='cpu')\n%load_ext gpunb")
    kernel.run("del old\nnew = torch.ones(8 * MiB, device='cpu')")
    assert kernel.value("[round(gpunb.cells()[-1].net('host') / MiB), gpunb.cells()[-1].rise('host')]") == [
        -32,
        0,
    ]


def test_a_checkpoint_that_is_mapped_is_not_ram(kernel):
    kernel.run("torch.save(batch().cpu(), 'w.pt')\nx = torch.load('w.pt', mmap=True)")
    assert kernel.value("names()") == []


def test_mapped_weights_are_listed_apart_and_once_under_their_model(kernel):
    kernel.run("""from safetensors.torch import load_file, save_file
with torch.device('cpu'):
    save_file(layers().state_dict(), 'w.safetensors')
    tools = {'net': layers(), 'other': layers()}
    for each in tools.values(): each.load_state_dict(load_file('w.safetensors'), assign=True)
    del each
    net = tools['net']; first = net[0]; optimiser = torch.optim.SGD(net.parameters())
    loss = net(torch.ones(1, 512)).sum()
""")
    mapped = kernel.value("[[each.name, each.bytes] for each in gpunb.holders().mapped]")
    assert (mapped, kernel.value("names()")) == ([["net", 3 * MiB], ["tools", 3 * MiB]], [])
    assert re.search(r"3.0 MiB +net +Sequential; weights", kernel.run("%gpumem who").text)


def test_a_kv_cache_is_called_that(kernel):
    kernel.run(
        "import transformers\ncache = transformers.DynamicCache()\n"
        "for n in range(2): cache.update(torch.ones(1, 1, 512, 512), torch.ones(1, 1, 512, 512), n)"
    )
    assert parts(kernel.value("row('cache')")) == {"KV cache": 4}


def test_unused_adapters_are_named_and_deleting_them_frees_what_is_said(kernel):
    kernel.run("""import peft
def lora(): return peft.LoraConfig(r=256, target_modules=['0', '2'])
base = layers(); model = peft.get_peft_model(base, lora())
for name in ('law', 'news'): model.add_adapter(name, lora()); model.set_adapter(name)
""")
    (row,) = kernel.value("[h.to_dict() for h in gpunb.holders() if h.adapters]")
    assert (row["expression"], row["adapters"], row["role"]) == (
        "model",
        ["default", "law"],
        "unused adapters",
    )
    deletion = f"for name in {row['adapters']}: model.delete_adapter(name)"
    assert freed_by(kernel, deletion) == row["frees"] == 4 * MiB
