"""A parked kernel, on the pretend driver: what resumes it, and what must neither resume nor touch it."""

import json
from pathlib import Path

SET_UP = """
from support import pretend, pretend_parking
machine = pretend.install()
import cupy, ipywidgets, os
x = cupy.empty(64 * MiB, 'u1')
driver = pretend_parking.Checkpoints(machine)
class Model:
    @property
    def weights(self): machine.synchronize(); return self
    def __repr__(self): machine.synchronize(); return 'model'
model, button, hooks = Model(), ipywidgets.Button(), []
button.on_click(lambda _: hooks.append(repr(model)))
get_ipython().events.register('pre_run_cell', lambda info: hooks.append(repr(model)))
get_ipython().events.register('post_execute', machine.synchronize)
folder, button_id = str(driver.folder), button.model_id
"""
IS_PARKED = "bool(gpunb.status().devices[0].parked)"


def test_a_kernel_stays_parked_until_a_cell_needs_it(kernel):
    kernel.run(SET_UP)
    kernel.run("%gpumem gc --idle 0.1s\n%gpumem watch")
    text = kernel.run("%gpumem park\nprint('left:', gpunb.status().devices[0].process)\n!echo shell").text
    assert all(each in text for each in ("gave back 364.0 MiB of cuda:0", "left: 0", "shell"))

    reply = kernel.run(
        "# only reports\n%gpumem\n%gpumem who\n%gpumem cells\n%gpumem map\n%gpumem gc --dry-run"
    )
    assert "Parked: 364.0 MiB" in reply.text
    assert "64.0 MiB  x" in reply.text
    kernel.run("%gpumem woh", fails=True)
    kernel.complete("model.weights.")
    inspected = kernel.client.inspect("model", reply=True, timeout=60)["content"]
    assert "parked" in inspected["data"]["text/plain"]
    for options in ({"silent": True}, {"store_history": False}):
        inspector = kernel.finish(kernel.client.execute("print(model)", stop_on_error=False, **options))
        assert (inspector.status, "is parked" in inspector.text) == ("error", True)
    answers = kernel.client.execute("", user_expressions={"a": "model", "b": "1"}, reply=True, timeout=60)
    assert {key: each["status"] for key, each in answers["content"]["user_expressions"].items()} == {
        "a": "error",
        "b": "ok",
    }
    kernel.listen(0.5)
    assert kernel.value(IS_PARKED)

    text = kernel.run("hooks.clear()\nprint(model)").text
    assert text.index("resumed") < text.index("model")
    assert kernel.value("driver.touches") == []

    text = kernel.run("gpunb.park()\nmodel").text
    assert "resumed" in text
    assert kernel.value("driver.touches") == []


def test_a_long_move_shows_a_bar_that_is_sent_before_it_and_cleared_after(kernel):
    kernel.run(SET_UP)
    kernel.run("import gpunb._actions.parking.move as move\nmove.ANNOUNCED_BYTES = 0")
    for cell, verb in (("%gpumem park", "Parking"), ("1", "Resuming")):
        bar, cleared, _ = kernel.run(cell).of_type("display_data", "update_display_data")
        assert bar["data"]["text/plain"].startswith(f"{verb} 364.0 MiB, which takes about 1 s")
        assert 'role="progressbar"' in bar["data"]["text/html"]
        assert (cleared["transient"], cleared["data"]["text/html"]) == (bar["transient"], "")


def test_without_room_the_cell_does_not_run_and_a_click_resumes_as_a_cell_does(kernel):
    kernel.run(SET_UP)
    cards = Path(kernel.value("folder"), "cards.json")
    click = {
        "comm_id": kernel.value("button_id"),
        "data": {"method": "custom", "content": {"event": "click"}},
    }
    kernel.run("driver.publish, publish = (lambda: None), driver.publish\npublish()\n%gpumem park")
    full = {
        uuid: card | {"used": card["total"], "pids": [[1, card["total"]]]}
        for uuid, card in json.loads(cards.read_text()).items()
    }
    roomy = cards.read_text()
    cards.write_text(json.dumps(full))
    text = kernel.run("ran = True", fails=True).text
    assert all(each in text for each in ("did not run", "620.0 MiB short", "has 8.0 GiB", "resume --wait"))
    assert "short" in kernel.run("%gpumem resume", fails=True).text
    assert "KeyboardInterrupt" in kernel.interrupt("%gpumem resume --wait\nran = True").text
    cards.write_text(roomy)

    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", click))
    assert not kernel.value(IS_PARKED)
    assert kernel.value("['ran' in dir(), hooks[-1], driver.touches]") == [False, "model", []]

    kernel.run("%gpumem park")
    process = kernel.manager.provisioner.process
    kernel.client.shutdown()
    assert process.wait(15) == 0
