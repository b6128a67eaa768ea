"""Every benchmark that this machine can run, each in a process of its own: `make bench`."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

#: Each script with its arguments, and what it needs beyond `make bench`'s own packages.
BENCHMARKS = {
    "recording numpy": (),
    "recording cupy": ("a GPU",),
    "parking": ("a GPU", "torch"),
    "torch_recording cpu": ("torch", "transformers"),
    "torch_recording cuda": ("a GPU", "torch", "transformers"),
    "forecasts": ("a GPU", "torch", "transformers"),
    "footprint": (),
    "holders": (),
    "cells": (),
    "pools host": (),
    "pools traces stranding small programs": ("a GPU",),
    "streams": (),
    "checker": (),
    "recordings": (),
    "cluster": (),
    "children": ("torch",),
}


def is_here(need):
    if need == "a GPU":
        probe = [sys.executable, "-c", "import cupy; cupy.empty(1)"]
        return subprocess.run(probe, capture_output=True).returncode == 0
    return importlib.util.find_spec(need) is not None


def main():
    scripts = sorted({command.split()[0] for command in BENCHMARKS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=scripts, default=scripts)
    wanted, failed = parser.parse_args().only, []
    for command, needs in BENCHMARKS.items():
        script, *arguments = command.split()
        if script not in wanted:
            continue
        print(f"\n=== {command}\n", flush=True)
        if missing := [need for need in needs if not is_here(need)]:
            print(f"Skipped: it needs {' and '.join(missing)}.")
        elif subprocess.call([sys.executable, Path(__file__).with_name(f"{script}.py"), *arguments]):
            failed.append(command)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
