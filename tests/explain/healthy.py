# ruff: noqa: E501
"""Notebooks in which nothing is wrong (model-labelled), each as its cells."""

HEALTHY = {
    "training": [
        "net = mlp(512, 16)\noptimizer = torch.optim.AdamW(net.parameters())\nlosses = []",
        *[
            "for _ in range(6):\n    loss = net(torch.ones(256, 512)).mean()\n    loss.backward()\n"
            "    optimizer.step(); optimizer.zero_grad(); losses.append(loss.item())"
        ]
        * 3,
    ],
    "a forward pass that waits for its backward": [
        "net = mlp(128, 8)",
        "loss = net(torch.ones(4096, 128)).sum()",
    ],
    "a data set and its splits": [
        "import time\nshards = [time.sleep(0.02) or np.ones(MiB, 'u1') for _ in range(30)]",
        "data = np.concatenate(shards)\ntrain, test = data[: 24 * MiB], data[24 * MiB :]\ndata",
    ],
    "a data set that a loop loads": [
        "np.save('image.npy', np.ones((256, 256)))",
        "images = []\nfor _ in range(40):\n    images.append(np.load('image.npy'))",
    ],
    "a list that a loop builds, and a later line joins": [
        "import time\nparts = []\nfor _ in range(30):\n    parts.append(np.ones(MiB, 'u1')); time.sleep(0.01)\n"
        "whole = np.concatenate(parts)"
    ],
    "a list that a function builds and returns": [
        "import time\ndef build():\n    parts = []\n    for _ in range(30):\n"
        "        parts.append(np.ones(MiB, 'u1')); time.sleep(0.01)\n    return parts",
        "shards = build()",
    ],
    "replay buffers that have only just filled": [
        "import collections, time\nrecent, window, ring = collections.deque(maxlen=28), [], [None] * 28",
        "for step in range(30):\n    recent.append(np.ones(MiB, 'u1'))\n    window.append(np.ones(MiB, 'u1'))\n"
        "    if len(window) > 28: window.pop(0)\n    ring[step % 28] = np.ones(MiB, 'u1')\n    time.sleep(0.01)",
    ],
    "a moving average of the weights": [
        "net = mlp(512, 24)\naverage = [each.detach().clone() for each in net.parameters()]",
        "for step in range(3):\n    for n, each in enumerate(net.parameters()):\n"
        "        average[n] = 0.9 * average[n] + 0.1 * each.detach()",
    ],
    "windows on a series": [
        "series, windows = torch.ones(8 * MiB), []\nfor step in range(40):\n    windows.append(series[step : step + 9])"
    ],
    "tokens that a loop joins": [
        "import time\ntokens = torch.ones(1)\nfor _ in range(30):\n"
        "    tokens = torch.cat([tokens, torch.ones(1)]); time.sleep(0.01)"
    ],
    "hooks that keep the last output of a slow pass": [
        "import time\nnet, features = mlp(128, 12), {}\ndef keep(layer, _, output):\n"
        "    features[id(layer)] = output; time.sleep(0.03)\nfor layer in net: layer.register_forward_hook(keep)",
        "score = net(torch.ones(4096, 128)).sum()",
    ],
    "a list that each step of a training builds anew": [
        "net = mlp(512, 24)",
        "for step in range(3):\n    net(torch.ones(2, 512)).sum().backward()\n    slopes = []\n"
        "    for each in net.parameters():\n        slopes.append(each.grad.clone())",
    ],
    "an index that a loop fills through a method, from a scaler": [
        "import time\nclass Index:\n    def __init__(self): self.vectors = []\n"
        "    def add(self, vector): self.vectors.append(vector)\n    def search(self): return len(self.vectors)\n"
        "def fit_transform(x): time.sleep(0.01); return x\nindex = Index()",
        "for _ in range(30):\n    index.add(fit_transform(np.ones(MiB, 'u1')))\nfound = index.search()",
    ],
    "an import that makes tables": [
        "open('tables.py', 'w').write('import numpy, time\\nT = []\\nfor _ in range(30):"
        " T.append(numpy.ones(2**17)); time.sleep(0.02)');",
        "import tables",
    ],
}
