# ruff: noqa: E501
"""Jobs that run out of memory, each with its right advice (model-labelled) and the edit that it asks for.

They restate, in small, problems that people report in forums and issue trackers.
"""

from typing import NamedTuple

PRELUDE = """
import gpunb, numpy as np, tempfile, torch, torch.nn.functional as F
from torch import nn
MiB = 2**20
def mlp(width, depth):
    return nn.Sequential(*[nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)])
def gpt(**settings):
    import transformers
    settings = dict(n_layer=6, n_embd=64, n_head=4, vocab_size=100, n_positions=1024, use_cache=False) | settings
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **settings))
def trainer_for(model, rows, length, metrics=None, **settings):
    import transformers
    data = [{"input_ids": row, "labels": row} for row in torch.zeros(rows, length, dtype=torch.long)]
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir="."), max_steps=2, save_strategy="no", disable_tqdm=True, use_cpu=True, **settings)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=metrics)
"""


class Job(NamedTuple):
    name: str
    limit_mib: int
    setup: list[str]
    cell: str
    code: str
    #: A pattern in the first advice.
    says: str
    #: The cell is cured by this replacement, in which `{0}` is the pattern's group. None needs no edit.
    edit: tuple[str, str] | None
    never_says: str = "fragment"


TRAIN = """x = torch.ones(4096, 128)
for _ in range(2):
    net(x).sum().backward()
    optimizer.step(); optimizer.zero_grad()"""
SGD = "optimizer = torch.optim.SGD(net.parameters(), 0.01)"
SMALL = f"net = mlp(128, 4)\n{SGD}"
UNET = """class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda i, o: nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU())
        self.down, self.middle, self.join, self.up = block(3, 8), block(8, 16), block(24, 8), block(16, 8)
    def forward(self, x):
        skip = self.down(x)
        x = self.middle(F.max_pool2d(skip, 2))
        x = self.join(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        x = self.up(torch.cat([x, skip], 1))
        return x
net = UNet()"""
LIGHTNING = """import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.outputs = mlp(128, 12), []
    def training_step(self, batch, _):
        return self.net(batch).mean()
    def validation_step(self, batch, _):
        self.outputs.append(self.net(batch))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
def loader(rows, batch_size):
    return torch.utils.data.DataLoader([torch.ones(16, 128)] * rows, batch_size)
def fitter():
    return lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
task = Task()"""

JOBS = [
    Job(
        "a batch that is too large",
        32,
        [f"net = mlp(128, 12)\n{SGD}"],
        TRAIN,
        "batch",
        r"smaller batch: (\d+), not 4096",
        ("4096", "{0}"),
    ),
    Job(
        "validation without no_grad",
        32,
        [f"net = mlp(128, 12).eval()\n{SGD}"],
        "scores = net(torch.ones(4096, 128))",
        "batch",
        r"torch\.no_grad",
        ("scores", "with torch.no_grad(): scores"),
        never_says="heckpoint",
    ),
    Job(
        "Trainer's batch",
        48,
        ["model = gpt()"],
        "trainer_for(model, 64, 64, per_device_train_batch_size=32).train();",
        "batch",
        r"`per_device_train_batch_size` to (\d+), not 32",
        ("=32", "={0}"),
    ),
    Job(
        "Lightning's batch",
        32,
        [LIGHTNING],
        "fitter().fit(task, loader(512, batch_size=256))",
        "batch",
        r"`batch_size` to (\d+), not 256.*accumulate_grad_batches",
        ("=256", "={0}"),
    ),
    Job(
        "one long sequence, which checkpointing fits",
        24,
        ["model = gpt(n_layer=12, attn_pdrop=0)\ntokens = torch.zeros(1, 512, dtype=torch.long)"],
        "model(tokens, labels=tokens).loss.backward()",
        "batch",
        r"`(model.gradient_checkpointing_enable\(\))`",
        ("model(", "{0}; model("),
    ),
    Job(
        "Adam's state",
        56,
        ["net = mlp(512, 16)"],
        "optimizer = torch.optim.AdamW(net.parameters())\n" + TRAIN.replace("4096, 128", "2, 512"),
        "optimiser-state",
        r"needs 32\.\d MiB.*whatever the batch.*`(torch.optim.Adafactor)`",
        ("torch.optim.AdamW", "{0}"),
        never_says="smaller batch",
    ),
    Job(
        "Adam's state, though the forward pass fails first",
        56,
        ["net = mlp(512, 16)"],
        "optimizer = torch.optim.AdamW(net.parameters())\n" + TRAIN.replace("4096, 128", "1024, 512"),
        "optimiser-state",
        r"whatever the batch",
        ("AdamW(net.parameters())\nx = torch.ones(1024", "Adafactor(net.parameters())\nx = torch.ones(64"),
    ),
    Job(
        "Trainer's optimiser",
        44,
        ["model = gpt(n_embd=256, n_layer=4)"],
        "trainer_for(model, 4, 8, per_device_train_batch_size=1).train();",
        "optimiser-state",
        r'`(optim="adafactor")`',
        ("=1)", "=1, {0})"),
    ),
    Job(
        "the temporaries of a foreach step",
        74,
        ["net = mlp(512, 16)"],
        "optimizer = torch.optim.Adam(net.parameters(), foreach=True)\n"
        + TRAIN.replace("4096, 128", "2, 512"),
        "optimiser-state",
        r"`(foreach=False)`",
        ("foreach=True", "{0}"),
    ),
    Job(
        "a model that does not load",
        24,
        [],
        "net = mlp(512, 32)",
        "weights",
        r"`(torch.set_default_dtype\(torch.bfloat16\))`",
        ("net = mlp(512, 32)", "{0}\nnet = mlp(512, 32)\ntorch.set_default_dtype(torch.float32)"),
    ),
    Job(
        "weights whose gradients do not fit",
        24,
        ["net = mlp(512, 16)"],
        "net(torch.ones(2, 512, dtype=net[0][0].weight.dtype)).sum().backward()",
        "weights",
        r"`(net.to\(torch.bfloat16\))`",
        ("net(torch", "net.zero_grad(); {0}; net(torch"),
    ),
    Job(
        "a model that is made again beside the old one",
        24,
        ["net = mlp(512, 16)"],
        "net = mlp(512, 16)",
        "unused",
        r"keeps its old value.*`del net`",
        None,
    ),
    Job(
        "an array from an earlier experiment",
        32,
        ["old = alias = np.ones(24 * MiB, 'u1')\nneeded = np.ones(MiB, 'u1')"],
        "result = np.tile(needed, 12)",
        "unused",
        r"does not use.*`del (old, alias|alias, old)`",
        None,
        never_says="del needed",
    ),
    Job(
        "logits over a large vocabulary",
        64,
        ["model = gpt(n_layer=2, n_embd=16, vocab_size=50000)\nmodel.gradient_checkpointing_enable()"],
        "tokens = torch.zeros(8, 16, dtype=torch.long)\nmodel(tokens, labels=tokens).loss.backward()",
        "one-request",
        r"logits and the loss.*1/(\d+) of the tokens",
        ("(8,", "(8 // {0},"),
        never_says="heckpoint",
    ),
    Job(
        "eager attention over a long sequence",
        32,
        ["tokens = torch.zeros(1, 1024, dtype=torch.long)"],
        "model = gpt(n_layer=2, attn_pdrop=0, attn_implementation='eager')\nmodel(tokens).logits.sum().backward()",
        "one-request",
        r'attention scores.*\(1, 4, 1024, 1024\).*`(attn_implementation="sdpa")`',
        ("attn_implementation='eager'", "{0}"),
    ),
    Job(
        "distances by broadcasting",
        32,
        ["test, train = np.ones((512, 64)), np.ones((1000, 64))"],
        "for rows in np.split(test, 1): nearest = ((rows[:, None] - train) ** 2).sum(2).argmin(1)",
        "one-request",
        r"\(512, 1000, 64\) float64.*1/(\d+)",
        ("test, 1", "test, {0}"),
    ),
    Job(
        "a merge on a key that repeats",
        32,
        ["import pandas as pd\norders = visits = pd.DataFrame({'shop': np.arange(6000) % 4, 'price': 1.0})"],
        "joined = orders.merge(visits, on='shop')",
        "one-request",
        r"9,000,000 rows.*`(drop_duplicates)`",
        ("(visits", "(visits.{0}('shop')"),
    ),
    Job(
        "a sparse matrix made dense",
        32,
        ["import scipy.sparse\ncounts = scipy.sparse.eye(4000, format='csr')"],
        "totals = counts.toarray().sum(0)",
        "one-request",
        r"Keep it sparse",
        (".toarray()", ""),
    ),
    Job(
        "a loss that is summed with its graph",
        32,
        [SMALL],
        "total = 0\nfor _ in range(40):\n    loss = net(torch.ones(512, 128)).mean()\n    total += loss",
        "kept-graph",
        r"`total` keeps the autograd graphs of \d+ steps.*line 4, keep `(.item\(\))`",
        ("+= loss", "+= loss{0}"),
    ),
    Job(
        "a function that lists its losses",
        32,
        [SMALL],
        "def evaluate():\n    losses = []\n    for _ in range(40):\n"
        "        loss = net(torch.ones(512, 128)).mean()\n        losses.append(loss)\n    return sum(losses)\n"
        "evaluate();",
        "kept-graph",
        r"`losses` in evaluate\(\).*line 5, keep `(.item\(\))`",
        ("append(loss)", "append(loss{0})"),
    ),
    Job(
        "a recurrent state that is never detached",
        32,
        ["cell = nn.GRUCell(128, 128)"],
        "state = torch.zeros(256, 128)\nfor _ in range(80):\n    state = cell(torch.ones(256, 128), state)",
        "kept-graph",
        r"`state` keeps.*line 3, keep.*`(.detach\(\))`",
        (", state)", ", state){0}"),
    ),
    Job(
        "the last output's graph, during the next forward pass",
        28,
        [f"net = mlp(128, 8)\n{SGD}"],
        "for _ in range(3):\n    out = net(torch.ones(2048, 128))",
        "kept-graph",
        r"`out` keeps a finished step's.*`(.detach\(\))`",
        ("128))", "128)){0}"),
    ),
    Job(
        "predictions gathered in a list",
        32,
        [SMALL],
        "outputs = []\nwith torch.no_grad():\n    for _ in range(40):\n        y = net(torch.ones(2048, 128))\n"
        "        outputs.append(y)",
        "piling-up",
        r"`outputs` grows.*line 5, keep only what you need",
        ("append(y)", "append(y.argmax(1))"),
    ),
    Job(
        "results joined with each turn",
        32,
        [],
        "gathered = torch.empty(0)\nfor _ in range(24):\n    gathered = torch.cat([gathered, torch.ones(MiB // 4)])",
        "piling-up",
        r"`gathered` grows.*twice.*line 3",
        ("// 4)", "// 4).mean(0, True)"),
    ),
    Job(
        "a comprehension over many files",
        32,
        [],
        "frames = [np.ones((256, 512)) for _ in range(64)]",
        "piling-up",
        r"line 1 pile up: 3\d had",
        ("512))", "512)).mean(0)"),
    ),
    Job(
        "Lightning's list of outputs",
        32,
        [LIGHTNING],
        "fitter().validate(task, loader(8192, batch_size=128));",
        "piling-up",
        r"`task.outputs` grows.*line 9",
        ("fitter()", "task.outputs = __import__('collections').deque(maxlen=1); fitter()"),
    ),
    Job(
        "Trainer gathers the logits for its metrics",
        32,
        ["model = gpt(n_layer=1, n_embd=16, vocab_size=2000)"],
        "trainer = trainer_for(model, 256, 16, metrics=lambda _: {})\ntrainer.evaluate();",
        "piling-up",
        r"`(preprocess_logits_for_metrics)`",
        ("trainer.evaluate", "trainer.{0} = lambda logits, _: logits.argmax(-1)\ntrainer.evaluate"),
    ),
    Job(
        "the first token of each batch, as a slice",
        32,
        [],
        "features = []\nfor _ in range(40):\n    hidden = torch.ones(16, 128, 128)\n    features.append(hidden[:, 0])",
        "view",
        r"`features` needs.*line 4, add `(.clone\(\))`",
        ("0])", "0]{0})"),
    ),
    Job(
        "a long generation",
        20,
        ["model = gpt(n_layer=8, use_cache=True).eval()"],
        "model.generate(torch.zeros(128, 4, dtype=torch.long), min_new_tokens=48, max_new_tokens=48, pad_token_id=0);",
        "kv-cache",
        r"Generate (\d+) sequences",
        ("128", "{0}"),
    ),
    Job(
        "autocast's copies of the weights",
        22,
        ["net = mlp(512, 16)"],
        "with torch.no_grad(), torch.autocast('cpu'): net(torch.ones(2, 512))",
        "library-cache",
        r"`(cache_enabled=False)`",
        ("'cpu'", "'cpu', {0}"),
    ),
    Job(
        "data that fills the room",
        32,
        [],
        "images = np.ones((62, MiB // 8), 'f4')\nmean = images[:3] + 1",
        "data",
        r"`images` alone has 31\.0 MiB.*smaller dtype",
        ("images = np.ones((62, MiB // 8), 'f4')", "del images; images = np.ones((62, MiB // 8), 'f2')"),
    ),
    Job(
        "results that cells have shown",
        32,
        ["np.ones(12 * MiB, 'u1')", "np.ones(12 * MiB, 'u1')"],
        "x = np.ones(12 * MiB, 'u1')",
        "hidden",
        r"gc --hidden` frees 24\.0 MiB",
        None,
    ),
    Job(
        "skip connections, whose locals hold the step's own graph",
        16,
        [UNET],
        "net(torch.ones(64, 3, 32, 32)).sum().backward()",
        "batch",
        r"smaller batch: (\d+), not 64",
        ("64", "{0}"),
        never_says="detach",
    ),
    Job(
        "a batch that fails in the first layer",
        8,
        [UNET],
        "net(torch.ones(128, 3, 32, 32)).sum().backward()",
        "batch",
        r"smaller batch: (\d+), not 128",
        ("128", "{0}"),
        never_says="One array",
    ),
    Job(
        "a teacher that runs with a graph",
        16,
        [f"teacher, net = mlp(128, 12), mlp(128, 1)\n{SGD}"],
        "x = torch.ones(2048, 128)\ntarget = teacher(x)\nF.mse_loss(net(x), target.detach()).backward()",
        "batch",
        r"^[^`]*If nothing.*?`(with torch.no_grad\(\):)`",
        ("target =", "{0} target ="),
    ),
    Job(
        "a generation that fails on its prompts",
        12,
        ["model = gpt(n_layer=8, use_cache=True).eval()"],
        "model.generate(torch.zeros(128, 48, dtype=torch.long), max_new_tokens=2, pad_token_id=0);",
        "batch",
        r"smaller batch: (\d+), not 128",
        ("128", "{0}"),
    ),
    Job(
        "a copy of the model",
        12,
        ["import copy\nnet = mlp(512, 8)"],
        "average = copy.deepcopy(net)",
        "weights",
        r"16\.0 MiB with their copy.*`(net.to\(torch.bfloat16\))`",
        ("(net)", "({0})"),
    ),
    Job(
        "a search that keeps each trial's model and optimiser",
        16,
        [
            "def trial(rate):\n    net = mlp(256, 2)\n    optimizer = torch.optim.Adam(net.parameters(), rate)\n"
            "    net(torch.ones(2, 256)).sum().backward(); optimizer.step()\n"
            "    return dict(net=net, optimizer=optimizer, score=1)"
        ],
        "results = {}\nfor rate in np.logspace(-5, -1, 12):\n    results[rate] = trial(rate)",
        "piling-up",
        r"`results` grows.*line 3, drop each model",
        ("trial(rate)", "trial(rate)['score']"),
    ),
    Job(
        "losses that are summed for one backward pass",
        16,
        [SMALL],
        "total = 0\nfor _ in range(16):\n    loss = net(torch.ones(512, 128)).mean()\n    total += loss\n"
        "(total / 16).backward()",
        "kept-graph",
        r"line 4, keep `.item\(\)`, and call `backward\(\)` on each step's loss",
        ("loss\n(total / 16).backward()", "loss.item(); loss.backward()"),
    ),
    Job(
        "a recurrent state under retain_graph",
        8,
        ["rnn = nn.GRU(64, 128)"],
        "state = None\nfor _ in range(16):\n    out, state = rnn(torch.ones(2, 128, 64), state)\n"
        "    out.sum().backward(retain_graph=True)",
        "kept-graph",
        r"`state` keeps.*line 3.*set `state` to `(.*?)`",
        ("True)", "True); state = {0}"),
    ),
    Job(
        "an object's history of metrics",
        16,
        [
            "class Runner:\n    def __init__(self):\n        self.net, self.history = mlp(128, 4), dict(loss=[])\n"
            "    def validate(self):\n        for _ in range(16):\n"
            "            self.history['loss'].append(self.net(torch.ones(512, 128)).mean())\nrunner = Runner()"
        ],
        "runner.validate()",
        "kept-graph",
        r"^`runner.history\['loss'\]` keeps.*line 6.*`(torch.no_grad\(\))`",
        ("runner", "with {0}: runner"),
        never_says="`self`",
    ),
    Job(
        "a function with many temporaries",
        32,
        ["data = np.ones(MiB // 2)"],
        "def score(x):\n    a = x + 1\n    b = a * 2\n    c = b - x\n    d = c * a\n    e = d + b\n    f = e / 2\n"
        "    g = f * c\n    h = g + d\n    return h.sum()\nscore(data);",
        "batch",
        r"temporaries are the bulk.*half of the data",
        ("score(data);", "sum(map(score, np.split(data, 2)));"),
    ),
    Job(
        "embeddings gathered by a comprehension",
        40,
        ["net = mlp(128, 6).eval()"],
        "vectors = torch.cat([net(torch.ones(256, 128)).mean(0) for _ in range(100)])",
        "kept-graph",
        r"\d\d calls of the model.*no_grad",
        ("vectors = ", "with torch.no_grad(): vectors = "),
        never_says="smaller batch",
    ),
    Job(
        "losses of many batches summed by a generator",
        40,
        ["net = mlp(128, 6)\noptimizer = torch.optim.Adam(net.parameters())"],
        "sum(net(torch.ones(256, 128)).mean() for _ in range(100)).backward()",
        "kept-graph",
        r"\d\d calls of the model.*`backward\(\)` on each",
        (
            "sum(net(torch.ones(256, 128)).mean() for _ in range(100))",
            "for _ in range(100): net(torch.ones(256, 128)).mean()",
        ),
        never_says="not 256",
    ),
    Job(
        "a step that calls many models once each",
        40,
        ["parts = [mlp(128, 1) for _ in range(30)]"],
        "x = torch.ones(2048, 128)\nfor part in parts:\n    x = part(x)\nx.sum().backward()",
        "batch",
        "smaller batch",
        ("2048", "512"),
        never_says="calls of the model",
    ),
    Job(
        "a gradient penalty",
        60,
        ["net = mlp(128, 4)"],
        "x = torch.ones(8192, 128, requires_grad=True)\n"
        "(slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)\n"
        "loss = (slope.square() + slope.abs() + slope.sin()).mean()\nloss.backward()",
        "batch",
        "smaller batch",
        ("8192", "2048"),
        never_says="kept results",
    ),
    Job(
        "a teacher whose gradients would not fit, and are never made",
        24,
        [f"teacher, net = mlp(512, 16).eval(), mlp(512, 1)\n{SGD}"],
        "x = torch.ones(256, 512)\ntarget = teacher(x)\nF.mse_loss(net(x), target.detach()).backward()",
        "batch",
        r"^[^`]*If nothing.*?`(with torch.no_grad\(\):)`",
        ("target =", "{0} target ="),
        never_says="their gradients",
    ),
    Job(
        "gradients of mapped weights, which half precision would bring into the room",
        12,
        [
            "with torch.device('meta'): net = mlp(512, 16)",
            "%gpumem limit none --device host\ntorch.save(mlp(512, 16).state_dict(), 'mapped.pt')\n"
            "net.load_state_dict(torch.load('mapped.pt', mmap=True), assign=True)\n%gpumem limit 12MiB --device host",
        ],
        "net(torch.ones(2, 512)).sum().backward()",
        "weights",
        r"`(requires_grad_\(False\))`",
        ("net(", "net.zero_grad(); net[:8].{0}; net("),
        never_says="half precision",
    ),
    Job(
        "a checkpoint that is read beside its model",
        26,
        ["net = mlp(512, 16)\ntorch.save(net.state_dict(), 'net.pt')"],
        "net.load_state_dict(torch.load('net.pt'));",
        "checkpoint",
        r"`(map_location.*?)`",
        ("'net.pt'", "'net.pt', {0}"),
        never_says="half precision",
    ),
    Job(
        "cosine similarities by broadcasting",
        48,
        ["net = mlp(32, 1)"],
        "a = b = net(torch.ones(512, 32))\nF.cosine_similarity(a[:, None], b[None], dim=2).sum().backward()",
        "one-request",
        r"`(F.normalize.*?)`",
        ("F.cosine_similarity(a[:, None], b[None], dim=2)", "({0})"),
    ),
    Job(
        "pairwise differences that a graph saves",
        48,
        ["net = mlp(32, 1)"],
        "z = net(torch.ones(512, 32))\n(z[:, None] - z).square().sum().backward()",
        "one-request",
        r"smaller batch: 1/(\d+)",
        ("512", "512 // {0}"),
        never_says="at a time",
    ),
    Job(
        "a merge on a unique key, with many columns",
        32,
        [
            "import pandas as pd\norders = pd.DataFrame({'shop': np.arange(50000) % 100})\n"
            "shops = pd.DataFrame(np.ones((100, 100))).assign(shop=range(100))"
        ],
        "for part in range(1): orders[part::1].merge(shops, on='shop').sum()",
        "one-request",
        r"merged table.*1/(\d+) of the rows",
        ("1): orders[part::1", "{0}): orders[part::{0}"),
        never_says="duplicates",
    ),
    Job(
        "a model and its optimiser that are made again beside the old ones",
        40,
        [
            "net = mlp(512, 8)\noptimizer = torch.optim.Adam(net.parameters())\n"
            "loss = net(torch.ones(2, 512)).sum()\nloss.backward(); optimizer.step()\n"
            "def evaluate(x): return net(x)"
        ],
        "net = mlp(512, 8)\noptimizer = torch.optim.Adam(net.parameters())\nfor _ in range(2):\n"
        "    loss = net(torch.ones(2, 512)).sum()\n    loss.backward(); optimizer.step()",
        "unused",
        r"keeps its old value, 32.*`del net, optimizer, loss`",
        None,
    ),
    Job(
        "the last turn's array, while the next is made",
        32,
        [],
        "for n in range(3):\n    table = np.ones(20 * MiB, 'u1')\n    table.sum()",
        "unused",
        r"`table` keeps its old value.*Put `(.*?)`",
        ("table = np", "{0}; table = np"),
    ),
    Job(
        "data that only a function from another cell reads",
        32,
        [
            f"net = mlp(128, 12)\n{SGD}\ndata = torch.ones(16384, 128)",
            "def next_batch(size): return data[:size].clone()",
        ],
        "net(next_batch(4096)).sum().backward()",
        "batch",
        r"smaller batch: (\d+), not 4096",
        ("4096", "{0}"),
        never_says="del data",
    ),
    Job(
        "a checkpoint that stays after it has been loaded",
        44,
        [
            "net = mlp(512, 16)\ntorch.save(dict(net=net.state_dict(), epoch=1), 'last.pt')",
            "saved = torch.load('last.pt')\nnet.load_state_dict(saved['net']);",
        ],
        "for _ in range(saved['epoch']): net(torch.ones(2, 512)).sum().backward()",
        "unused",
        r"second copy.*`del saved\['net'\]`",
        None,
    ),
    Job(
        "a hook that fills a dict, which must outlive the commands",
        32,
        [
            f"import collections\n{SMALL}\nseen = collections.defaultdict(list)\n"
            "for layer in [*net, *[each[0] for each in net]]:\n"
            "    layer.register_forward_hook(lambda module, _, output: seen[id(module)].append(output.detach()))"
        ],
        "for _ in range(40): net(torch.ones(512, 128)).sum().item()",
        "piling-up",
        r"`seen` grows.*`seen.clear\(\)`",
        ("40", "2"),
        never_says="does not use",
    ),
    Job(
        "a function that caches a mask for each length",
        32,
        ["import functools"],
        "@functools.lru_cache(maxsize=None)\ndef mask(n): return torch.ones(n, n)\n"
        "for n in range(400, 500): mask(n).sum()",
        "piling-up",
        r"`mask` keeps its results.*`maxsize`.*`mask.cache_clear\(\)`",
        ("None", "2"),
    ),
    Job(
        "a replay buffer whose cap is too high",
        32,
        ["import collections"],
        "replay = collections.deque(maxlen=1000)\nfor n in range(200):\n    replay.append((np.ones(MiB // 16), n))",
        "piling-up",
        r"Cap it at (\d+) items.*`replay.clear\(\)`",
        ("1000", "{0}"),
    ),
    Job(
        "rows joined by np.r_",
        32,
        [],
        "rows = np.empty(0)\nfor _ in range(24):\n    rows = np.r_[rows, np.ones(MiB // 8)]",
        "piling-up",
        r"`rows` grows.*twice",
        ("// 8", "// 32"),
    ),
    Job(
        "a batch that is too large, beside an average of the weights and a list of examples",
        40,
        [f"net = mlp(256, 16)\n{SGD}"],
        "average, examples = {}, []\nfor name, each in net.named_parameters():\n"
        "    average[name] = each.detach().clone()\nfor _ in range(8):\n    examples.append(torch.ones(MiB // 8))\n"
        "net(torch.ones(2048, 256)).sum().backward()",
        "batch",
        r"smaller batch: (\d+), not 2048",
        ("2048", "{0}"),
        never_says="grows",
    ),
    Job(
        "a column that is subtracted from a vector",
        32,
        ["truth, guess = np.ones(4000), np.ones((4000, 1))"],
        "error = abs(truth - guess).mean()",
        "one-request",
        r"\(4000, 1\)` broadcasts.*`(.ravel\(\))`",
        ("guess", "guess{0}"),
    ),
    Job(
        "an earlier model, from the cell that defined the training function",
        56,
        [
            "def train(net):\n    optimizer = torch.optim.Adam(net.parameters())\n"
            "    net(torch.ones(2, 512)).sum().backward(); optimizer.step()\nnet = mlp(512, 12); train(net)"
        ],
        "other = mlp(512, 10); train(other)",
        "unused",
        r"does not use.*`del net`",
        ("other =", "del other; other ="),
    ),
    Job(
        "an old result, while a function makes the new one",
        32,
        ["def simulate():\n    field = np.ones(20 * MiB, 'u1')\n    return field\nresult = simulate()"],
        "result = simulate()",
        "unused",
        r"`del result` before In\[\d+\] line 1\.",
        None,
    ),
    Job(
        "each layer's output, for a few inputs",
        40,
        [
            "class Net(nn.Sequential):\n    def forward(self, x): return [each(x) for each in self]\nnet = Net(*mlp(128, 12))"
        ],
        "maps = {}\nwith torch.no_grad():\n    for name in 'abcdef':\n        maps[name] = net(torch.ones(2048, 128))",
        "piling-up",
        r"`maps` grows.*line 4",
        ("128))", "128))[-1]"),
    ),
    Job(
        "square images in a list that becomes an array",
        32,
        ["images = []\nfor _ in range(20):\n    images.append(np.ones((360, 360)))"],
        "video = np.array(images)",
        "piling-up",
        r"`images` has.*twice.*make the whole array first",
        ("np.array(images)", "np.empty((20, 360, 360))"),
        never_says="pair",
    ),
    Job(
        "a scaled product of all rows",
        32,
        ["points = np.ones((4000, 4))"],
        "for rows in np.split(points, 1): np.exp(0.5 * rows.dot(points.T)).sum()",
        "one-request",
        r"every pair.*1/(\d+) of the rows",
        (", 1)", ", {0})"),
        never_says="ravel",
    ),
    Job(
        "bytes that a division turns into float64",
        32,
        ["images = np.ones((48, 300, 300), 'u1')"],
        "scaled = images / 255",
        "one-request",
        r"use (float32)",
        ("255", "np.{0}(255)"),
        never_says="pair",
    ),
    Job(
        "graphs that create_graph leaves in the gradients",
        32,
        ["net = mlp(128, 2)"],
        "for _ in range(60):\n    net(torch.ones(128, 128)).square().mean().backward(create_graph=True)",
        "kept-graph",
        r"Call `(zero_grad\(\))`",
        ("for _ in range(60):\n", "for _ in range(60):\n    net.{0}\n"),
    ),
    Job(
        "a running average of tensors, which must outlive the commands",
        32,
        [f"import types\n{SMALL}\nmeter = types.SimpleNamespace(average=0)"],
        "for _ in range(40):\n    meter.average = 0.9 * meter.average + 0.1 * net(torch.ones(512, 128)).mean()",
        "kept-graph",
        r"`meter.average` keeps.*`(.item\(\))`",
        (".mean()", ".mean(){0}"),
    ),
    Job(
        "a generator that fails before its critic has run",
        24,
        [
            f"net, critic = mlp(128, 8), mlp(128, 8)\n{SGD}\nother = torch.optim.SGD(critic.parameters(), 0.01)"
        ],
        "critic(net(torch.ones(4096, 128))).sum().backward()",
        "batch",
        r"smaller batch: (\d+), not 4096. If other models run",
        ("4096", "{0} // 2"),
    ),
    *(
        Job(
            f"trials that refer to themselves, {name}",
            60,
            [
                "import gc\nclass Trial:\n    def __init__(self):\n        self.net, self.me = nn.Linear(1024, 1024), self\n"
                "        self.optimizer = torch.optim.Adam(self.net.parameters())\n    def run(self):\n"
                "        self.net(torch.ones(4, 1024)).sum().backward()\n        self.optimizer.step()"
            ],
            f"gc.disable()\ntry:\n    for _ in range(8):\n        Trial().run()\nfinally:\n    {ending}",
            code,
            r"call `(gc.collect\(\))` after each",
            ("Trial().run()", "Trial().run(); {0}; gc.enable()"),
            never_says="grows",
        )
        for name, ending, code in [
            ("still there", "pass", "hidden"),
            ("since collected", "gc.collect()", "piling-up"),
        ]
    ),
]
