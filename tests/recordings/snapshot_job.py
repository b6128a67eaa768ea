"""Trains a little on a GPU, and writes a snapshot with PyTorch's own figures beside it.

`data/pytorch.pickle` and `data/pytorch.json` came from this on an H200, with the folders in it renamed.
"""

import contextlib
import json
import sys

import torch

stem, max_entries = sys.argv[1], int(sys.argv[2])
older = torch.empty(3_000_001, dtype=torch.uint8, device="cuda")
dropped = torch.empty(5_000_000, dtype=torch.uint8, device="cuda")
torch.cuda.memory._record_memory_history(max_entries=max_entries, stacks=sys.argv[3])
del dropped
model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10)).cuda()
for _ in range(3):
    model(torch.ones(1000, 512, device="cuda")).sum().backward()
with contextlib.suppress(torch.OutOfMemoryError):
    torch.empty(1 << 44, dtype=torch.uint8, device="cuda")
spike = torch.empty(200_000_000, dtype=torch.uint8, device="cuda")
del spike
stats = torch.cuda.memory_stats()
torch.cuda.memory._dump_snapshot(f"{stem}.pickle")
names = {"peak": "requested_bytes.all.peak", "used": "requested_bytes.all.current"}
names["held"] = "reserved_bytes.all.current"
with open(f"{stem}.json", "w") as file:
    json.dump({name: stats[key] for name, key in names.items()}, file)
