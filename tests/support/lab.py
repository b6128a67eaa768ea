"""A private JupyterLab, driven by headless Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from support.machine import child_environment

PANEL = "window.jupyterapp.shell.currentWidget"


class Lab:
    def __init__(self, root, scale=1):
        self.root, self._scale = Path(root).resolve(), scale
        self._token = secrets.token_hex(16)

    def __enter__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        with ExitStack() as stack:
            self._start_server(stack)
            chromium = stack.enter_context(sync_playwright()).chromium
            self.browser = chromium.launch(executable_path=shutil.which("chromium"))
            stack.callback(self.browser.close)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def _start_server(self, stack):
        folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        state = {name: os.fspath(self.root / ".state" / name) for name in folders}
        settings = Path(state["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab/apputils-extension")
        settings.mkdir(parents=True, exist_ok=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        log = stack.enter_context((self.root / "server.log").open("w"))
        options = f"""--no-browser --allow-root --ip=127.0.0.1 --port={self._port} --ServerApp.port_retries=0
            --LabApp.expose_app_in_browser=True --LabApp.news_url=None --LabApp.extension_manager=readonly
            --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"""
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options.split()],
            cwd=self.root,
            env=child_environment(**state, JUPYTER_TOKEN=self._token),
            stdout=log,
            stderr=log,
        )
        stack.callback(lambda: (server.terminate(), server.wait(60)))
        deadline = time.monotonic() + 120
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            time.sleep(0.2)
        raise RuntimeError(f"JupyterLab did not start; see {log.name}")

    def open(self, name, cells=None, width=1200, height=1000):
        """Open a notebook in a new page, first writing it if the sources of its `cells` are given."""
        if cells is not None:
            notebook = nbformat.v4.new_notebook(
                cells=[nbformat.v4.new_code_cell(source) for source in cells],
                metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
            )
            nbformat.write(notebook, self.root / name)
        page = self.browser.new_page(
            viewport={"width": width, "height": height}, device_scale_factor=self._scale
        )
        page.set_default_timeout(90_000)
        page.on("dialog", lambda dialog: dialog.accept())
        workspace = f"w{secrets.token_hex(4)}"
        page.goto(f"http://127.0.0.1:{self._port}/lab/workspaces/{workspace}/tree/{name}?token={self._token}")
        notebook = Notebook(page)
        notebook.ready()
        return notebook


class Notebook:
    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))

    def js(self, body, arg=None):
        """Run an async function's body in the page, with `app`, `panel` and `arg` in scope."""
        return self.page.evaluate(
            f"async arg => {{ const app = window.jupyterapp, panel = {PANEL}; {body} }}", arg
        )

    def ready(self):
        self.page.wait_for_function(f"window.jupyterapp && {PANEL}?.context?.isReady")
        self.page.wait_for_function(f"{PANEL}.sessionContext.session?.kernel?.status === 'idle'")

    def command(self, name, arguments=None):
        """Start one of JupyterLab's commands; `wait` waits for it."""
        start = "window.done = false; app.commands.execute(...arg).finally(() => { window.done = true })"
        self.js(start, [name, arguments or {}])

    def wait(self, timeout=180):
        # The kernel's status is no guide, as widget traffic flips it.
        self.page.wait_for_function("window.done", timeout=timeout * 1000, polling=50)

    def start(self, index):
        self.js("panel.content.activeCellIndex = arg; panel.content.deselectAll()", index)
        self.command("notebook:run-cell")

    def run(self, index, timeout=180):
        """Run a cell and give its text. Raises if the cell did."""
        self.start(index)
        self.wait(timeout)
        outputs = self.outputs(index)
        for output in outputs:
            if output["output_type"] == "error":
                raise RuntimeError(f"cell {index}: {output['ename']}: {output['evalue']}")
        return "".join("".join(o.get("text") or o.get("data", {}).get("text/plain", "")) for o in outputs)

    def outputs(self, index):
        return self.js("return panel.content.model.cells.get(arg).outputs.toJSON()", index)

    def save(self):
        self.js("await panel.context.save()")

    def set_theme(self, name):
        self.command("apputils:change-theme", {"theme": f"JupyterLab {name}"})
        self.page.wait_for_function(f"document.body.dataset.jpThemeName === 'JupyterLab {name}'")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def close(self):
        self.js("await panel.sessionContext.shutdown()")
        self.page.close()
