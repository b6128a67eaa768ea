"""A real ipykernel, spoken to as a front end would."""

import json
import queue
import re
import time
from dataclasses import dataclass

from jupyter_client.manager import start_new_kernel

from support.machine import child_environment

TIMEOUT = 180


@dataclass
class Reply:
    status: str
    messages: list

    def of_type(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def text(self):
        """Everything that the cell showed, in order."""
        pieces = []
        for content in self.of_type("stream", "display_data", "execute_result", "error"):
            shown = content.get("text") or content.get("data", {}).get("text/plain")
            pieces.append(shown if shown is not None else "\n".join(content.get("traceback", ())))
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(pieces))

    @property
    def html(self):
        return "".join(c["data"].get("text/html", "") for c in self.of_type("display_data", "execute_result"))


class Kernel:
    def __init__(self, folder, **environment):
        environment = child_environment(IPYTHONDIR=str(folder / ".ipython"), **environment)
        self.manager, self.client = start_new_kernel(startup_timeout=TIMEOUT, cwd=folder, env=environment)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, fails=False):
        reply = self.finish(self.client.execute(code, stop_on_error=False))
        assert (reply.status != "ok") == fails, reply.text
        return reply

    def interrupt(self, code):
        """Run a cell, and interrupt it once it has printed something."""
        request = self.client.execute(code, stop_on_error=False)
        while self.client.get_iopub_msg(timeout=TIMEOUT)["msg_type"] != "stream":
            pass
        time.sleep(0.2)
        self.manager.interrupt_kernel()
        return self.finish(request)

    def finish(self, request):
        messages = []
        while True:
            message = self.client.get_iopub_msg(timeout=TIMEOUT)
            messages.append(message)
            is_idle = message["content"].get("execution_state") == "idle"
            if is_idle and message["parent_header"].get("msg_id") == request:
                break
        while (reply := self.client.get_shell_msg(timeout=TIMEOUT))["parent_header"]["msg_id"] != request:
            pass
        return Reply(reply["content"]["status"], messages)

    def value(self, expression):
        """Evaluate without running a cell, so that neither the history nor `_` changes."""
        code = f"print(__import__('json').dumps({expression}))"
        reply = self.finish(self.client.execute(code, silent=True, store_history=False))
        assert reply.status == "ok", reply.text
        return json.loads("".join(c["text"] for c in reply.of_type("stream") if c["name"] == "stdout"))

    def listen(self, seconds):
        """The messages that arrive while no cell runs."""
        messages, deadline = [], time.monotonic() + seconds
        try:
            while (left := deadline - time.monotonic()) > 0:
                messages.append(self.client.get_iopub_msg(timeout=left))
        except queue.Empty:
            pass
        return Reply("ok", messages)

    def complete(self, code):
        return self.client.complete(code, reply=True, timeout=TIMEOUT)["content"]["matches"]
