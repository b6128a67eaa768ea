"""`park()` and `resume()` beside the driver's bare calls: `python benchmarks/parking.py`."""

import argparse
import ctypes
import os
import time

import torch
from paired import alternate

import gpunb


def bare():
    driver, start = ctypes.CDLL("libcuda.so.1"), time.perf_counter()
    for step in ("Lock", "Checkpoint", "Restore", "Unlock"):
        if status := getattr(driver, f"cuCheckpointProcess{step}")(os.getpid(), None):
            raise RuntimeError(f"{step} failed with CUDA error {status}")
    return time.perf_counter() - start


def through_gpunb():
    start = time.perf_counter()
    gpunb.park()
    gpunb.resume()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    gpunb.start()
    tensor = torch.ones(4 << 30, dtype=torch.uint8, device="cuda")
    through_gpunb()  # first, since it refuses where the bare calls would do harm
    ratio, seconds = alternate(through_gpunb, bare, parser.parse_args().rounds)
    moved = gpunb.status().devices[0].process / 2**30
    print(f"{moved:.1f} GiB out and back: bare calls {seconds:.2f} s, gpunb {ratio:.3f}x (target 1.15x)")
