"""A promise is kept: each job runs out of memory, takes the advice as given, and then passes."""

import contextlib
import re

import pytest
from explain.healthy import HEALTHY
from explain.jobs import JOBS, PRELUDE
from support.figures import MiB
from support.kernel import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("advice")]


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("advice"))) as kernel:
        # Each walk of the heap, and each collection, would spend most of its time on the libraries' code.
        kernel.run(f"%load_ext gpunb{PRELUDE}import gc, lightning, pandas, peft\ntrainer_for(gpt(), 1, 1);")
        # IPython takes longer to colour a deep traceback than the job takes to fail.
        kernel.run("%xmode minimal\ngc.collect(); gc.freeze()")
        yield kernel


@pytest.fixture
def notebook(shared_kernel):
    # What is left after the reset is the code that libraries have imported since.
    shared_kernel.run("%gpumem limit none --device host\n%reset -f\n%gpumem gc --hidden")
    shared_kernel.run("%reload_ext gpunb\nimport gc; gc.collect(); gc.freeze()")
    shared_kernel.run(PRELUDE)
    return shared_kernel


def advice_of(kernel, report):
    return kernel.value(f"[each.to_dict() for each in {report}.advice]")


def words(advice):
    return " ".join(f"{each['finding']} {each['cure']}" for each in advice)


def host_used(kernel):
    return kernel.value("sum(pool.used for pool in gpunb.status().pools if pool.device == 'host')")


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_the_advice_is_right_and_its_cure_works(notebook, job):
    for cell in (f"%gpumem limit {job.limit_mib}MiB --device host", *job.setup):
        notebook.run(cell)
    reply = notebook.run(job.cell, fails=True)
    shown = reply.of_type("display_data")[-1]["data"]["text/plain"]
    advice = advice_of(notebook, "gpunb.last_oom()")
    assert advice and advice[0]["code"] == job.code, shown
    assert advice[0]["finding"] in shown.splitlines()[0]
    match = re.search(job.says, words([each for each in advice if each["code"] == job.code]))
    assert match, shown
    assert job.never_says not in shown
    assert len(notebook.run("%gpumem why").text.splitlines()) <= 30

    hidden = [each for each in advice[1:] if each["code"] == "hidden"]
    notebook.run("\n".join(line for each in (advice[0], *hidden) for line in each["commands"]) or "pass")
    old, new = job.edit or ("", "")
    assert old in job.cell
    notebook.run(job.cell.replace(old, new.replace("{0}", match[match.re.groups])))


@pytest.mark.parametrize("cells", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_notebook_gets_no_advice(notebook, cells):
    for cell in cells[:-1]:
        notebook.run(cell)
    assert "Saves" not in notebook.run(f"%%gpumem\n{cells[-1]}").text
    assert advice_of(notebook, "gpunb.holders()") == []
    assert notebook.value("gpunb.leaks().to_dict()") == {"rows": [], "is_incomplete": False, "advice": []}


WASTE = {
    "view": (["features = []\nfor _ in range(8):\n    features.append(torch.ones(16, 512, 128)[:, 0])"], 3),
    "view, as NumPy's": (["features = [torch.ones(16, 512, 128)[:, 0].numpy() for _ in range(8)]"], 1),
    "view, left by a loop": (["total = 0\nfor row in np.ones((64, MiB // 16)): total += row.sum()"], 2),
    "kept-graph, the last of them shared": (
        [
            "net, total = mlp(128, 4), 0\nfor _ in range(5):\n"
            "    out = net(torch.ones(2048, 128))\n    total = total + out.mean()"
        ],
        4,
    ),
    "piling-up, in training": (
        [
            "net, seen = mlp(128, 1), []\nfor _ in range(24):\n    out = net(torch.ones(2048, 128))\n"
            "    out.sum().backward()\n    seen.append(out.detach() + 1)\nmean = sum(seen).mean()"
        ],
        5,
    ),
    "kept-graph": (
        [
            "net = mlp(128, 4)\ndef capture(layer):\n    layer.seen = []\n"
            "    layer.register_forward_hook(lambda module, _, output: module.seen.append(output.mean()))\n"
            "[capture(layer) for layer in net];",
            "for _ in range(8): net(torch.ones(2048, 128)).sum().item()",
        ],
        4,
    ),
    "piling-up": (["history = []", *["# next\nhistory.append(np.ones(8 * MiB, 'u1'))"] * 4], 2),
    "hidden": (["np.ones(32 * MiB, 'u1')"], 1),
}


@pytest.mark.parametrize("code", WASTE)
def test_who_names_waste_and_its_commands_give_the_bytes_back(notebook, code):
    cells, line = WASTE[code]
    for cell in cells:
        notebook.run(cell)
    (advice,) = advice_of(notebook, "gpunb.holders()")
    assert (advice["code"], advice["origin"]["line"]) == (code.partition(",")[0], line)
    assert advice["cure"] in notebook.run("%gpumem who").text
    before = host_used(notebook)
    notebook.run("\n".join(advice["commands"]))
    assert (
        before - host_used(notebook) == pytest.approx(advice["bytes"], rel=0.02)
        and advice["bytes"] > 16 * MiB
    )
    assert advice_of(notebook, "gpunb.holders()") == []


def test_a_list_that_a_loop_builds_gets_advice_from_leaks_and_from_who_once_it_is_large(notebook):
    notebook.run("parts = []\nfor _ in range(24):\n    parts.append(np.ones(MiB, 'u1'))")
    assert notebook.value("[leak.holder for leak in gpunb.leaks()]") == ["parts"]
    assert [each["code"] for each in advice_of(notebook, "gpunb.leaks()")] == ["piling-up"]
    assert advice_of(notebook, "gpunb.holders()") == []
    notebook.run("%gpumem limit 64MiB --device host")
    assert [each["code"] for each in advice_of(notebook, "gpunb.holders()")] == ["piling-up"]


def test_slices_in_tuples_get_no_command_that_would_fail(notebook):
    notebook.run("pairs = [(torch.ones(16, 512, 128)[:, 0], label) for label in range(8)]")
    (advice,) = advice_of(notebook, "gpunb.holders()")
    assert (advice["code"], advice["commands"]) == ("view", [])


def test_unused_adapters_are_deleted_and_the_model_stays(notebook):
    notebook.run(
        "import peft\nlora = lambda: peft.LoraConfig(r=512, target_modules=['0', '1'])\n"
        "model = peft.get_peft_model(nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)), lora())"
    )
    for name in "abcd":
        notebook.run(f"# next\nmodel.add_adapter({name!r}, lora()); model.set_adapter({name!r})")
    (advice,) = advice_of(notebook, "gpunb.leaks()")
    assert advice["code"] == "piling-up" and "model.delete_adapter(" in advice["cure"]
    before = host_used(notebook)
    notebook.run("\n".join(advice["commands"]))
    assert before - host_used(notebook) == advice["bytes"] == 32 * MiB


def test_a_quick_loop_that_keeps_its_graphs_is_a_leak_and_its_profile_says_so(notebook):
    notebook.run("net = mlp(128, 2)\ntotal = 0")
    text = notebook.run("%%gpumem\nfor _ in range(12):\n    total += net(torch.ones(2048, 128)).mean()").text
    assert "`total` keeps the autograd graphs of 12 steps. On In" in text
    assert notebook.value("[[leak.holder, leak.line] for leak in gpunb.leaks()]") == [["total", 3]]
    assert [each["code"] for each in advice_of(notebook, "gpunb.leaks()")] == ["kept-graph"]


@pytest.mark.parametrize("turns", [4, 8])
def test_a_slow_loop_that_keeps_its_graphs_grows_by_a_graph_each_turn(notebook, turns):
    notebook.run(
        "import time\nnet, losses = mlp(128, 6), []\n"
        "for layer in net: layer.register_forward_hook(lambda *_: time.sleep(0.01))"
    )
    notebook.run(f"for _ in range({turns}):\n    losses.append(net(torch.ones(2048, 128)).mean())")
    (leak,) = notebook.value("gpunb.leaks().to_dict()['rows']")
    assert (leak["runs"], leak["bytes_per_run"]) == (turns, leak["bytes"] // turns)


def test_a_profile_that_nearly_fills_the_room_is_advised(notebook):
    notebook.run("%gpumem limit 54MiB --device host\nnet = mlp(128, 12)")
    notebook.run("with gpunb.profile() as p: net(torch.ones(4096, 128)).sum().backward()")
    assert advice_of(notebook, "p")[0]["code"] == "batch"


@pytest.mark.parametrize(
    "cell",
    [
        "trainer_for(model, 16, 64, per_device_train_batch_size=8).train();",
        "model.generate(torch.zeros(32, 4, dtype=torch.long), max_new_tokens=40, use_cache=True);",
    ],
    ids=["Trainer", "generation"],
)
def test_a_report_on_a_librarys_loop_fits_one_screen(notebook, cell):
    notebook.run("model = gpt()")
    shown = notebook.run(f"%%gpumem\n{cell}").of_type("display_data")[-1]["data"]
    text = shown["text/plain"]
    assert len(text.splitlines()) <= 30 and "transformer.h.*." in text, text
    assert not re.search(r"module\.py|_contextlib|  0 Bytes|· ·", text), text
    assert "module.py" in shown["text/html"]
