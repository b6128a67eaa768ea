"""A script that answers each line of input, a card's UUID, with a line of JSON about that card.

Its argument is the folder of ``pynvml``. It imports nothing of gpunb's, so that it starts quickly.
"""

import json
import sys
from typing import Any


def _read(pynvml: Any, uuid: str) -> dict[str, Any]:
    card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    try:
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        is_exclusive = pynvml.nvmlDeviceGetComputeMode(card) != pynvml.NVML_COMPUTEMODE_DEFAULT
    except pynvml.NVMLError:
        running, is_exclusive = [], False
    # Read last, since a restore may follow.
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
    return {
        "total": memory.total - memory.reserved,
        "used": memory.used,
        "processes": [[process.pid, process.usedGpuMemory or None] for process in running],
        "is_exclusive": is_exclusive,
    }


def _serve() -> None:
    sys.path.append(sys.argv[1])
    import pynvml

    pynvml.nvmlInit()
    for line in sys.stdin:
        print(json.dumps(_read(pynvml, line.strip())), flush=True)


if __name__ == "__main__":
    _serve()
