"""All that a running launch consists of, apart from its groups of threads."""

from collections.abc import Callable

from gpunb._kernels.arguments import Arguments
from gpunb._kernels.arrays import Array
from gpunb._kernels.code.program import Program
from gpunb._kernels.code.ptx import Instruction
from gpunb._kernels.machine.absence import AbsenceExplainer
from gpunb._kernels.machine.copies import AsynchronousCopies
from gpunb._kernels.machine.layout import Layout
from gpunb._kernels.machine.log import Log
from gpunb._kernels.machine.memory import Memory
from gpunb._kernels.machine.ordering import Ordering
from gpunb._kernels.machine.phases import PhasedBarriers
from gpunb._kernels.machine.snapshots import SnapshotTaker
from gpunb._kernels.machine.taints import Taints
from gpunb._kernels.machine.threads import Threads
from gpunb._kernels.machine.work import Work
from gpunb._kernels.shape import LaunchShape


class LaunchState:
    def __init__(
        self, program: Program, shape: LaunchShape, log: Log, traced_block: int, contrary: bool
    ) -> None:
        self.program = program
        self.shape = shape
        self.log = log
        self.work = Work()
        self.order = Ordering(program.has_fences or program.has_partial_barriers, self.work)
        self.taints = Taints(self.order, log)
        self.memory = Memory(self.order, log, self.taints, contrary)
        self.tracer = SnapshotTaker(shape, traced_block, self.memory, self.order, log)
        #: Basic blocks run so far.
        self.clock = 0
        #: The line being run.
        self.line = 0
        #: The tensor cores' instructions, translated. Their arrays must not outlive a check.
        self.matrix_steps: dict[Instruction, Callable[..., None]] = {}

    def load(self, arguments: Arguments) -> None:
        self.layout = Layout(self.memory, self.program, self.shape, arguments)

    def start_batch(self, blocks: range) -> None:
        self.threads = Threads(self.shape, blocks)
        for part in (self.order, self.memory, self.log, self.tracer):
            part.start_batch(self.threads)
        #: By call depth and register, a value for every lane.
        self.register_file: dict[tuple[int, str], Array] = {}
        self.absence = AbsenceExplainer(self.threads)
        self.taints.start_batch()
        self.copies = AsynchronousCopies(self.order)
        self.phases = PhasedBarriers(self.memory, self.order, self.log)
