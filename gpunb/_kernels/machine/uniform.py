"""Instructions whose inputs all threads share, as a loop's counter and the addresses of local arrays.

In an inner loop they are most of the code, and they compute the same few values over and over. So those of
a stretch of code are gathered into one step, which remembers its results.
"""

from collections.abc import Set
from dataclasses import dataclass, field

from gpunb._kernels.arrays import Array
from gpunb._kernels.code.ptx import Symbol
from gpunb._kernels.machine.frames import Frame
from gpunb._kernels.machine.propagation import Step, run_steps
from gpunb._kernels.machine.work import Cost

_MAX_REMEMBERED = 1024


@dataclass(eq=False)
class UniformSteps:
    steps: list[Step] = field(default_factory=list)
    #: The registers and symbols that they read before writing, and the registers that later code reads.
    inputs: list[str] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)
    outputs: Set[str] = frozenset()
    writes: set[str] = field(default_factory=set)
    _results: dict[bytes, dict[str, Array]] = field(default_factory=dict)

    def add(self, step: Step) -> None:
        assert step.instruction
        self.steps.append(step)
        self.inputs += sorted(step.reads - self.writes - {*self.inputs})
        self.symbols += [each for each in step.instruction.operands[1:] if isinstance(each, Symbol)]
        self.writes |= step.writes

    def __call__(self, frame: Frame) -> None:
        key, tainted = b"", frame.state.taints.keys_at[frame.context.depth]
        for name in self.inputs:
            if (values := frame[name]).size > 1:
                return self._run_each(frame)
            key += values.tobytes()
        if tainted and not (tainted.isdisjoint(self.inputs) and tainted.isdisjoint(self.writes)):
            return self._run_each(frame)
        for symbol in self.symbols:
            key += frame.symbol_value(symbol).tobytes()
        if (results := self._results.get(key)) is None:
            if len(self._results) >= _MAX_REMEMBERED:
                self._results.clear()
            run_steps(frame, self.steps)
            results = self._results[key] = {name: frame[name] for name in self.outputs}
        return frame.update(results)

    def _run_each(self, frame: Frame) -> None:
        frame.state.work.add(Cost.STEP, frame.lanes.size, len(self.steps))
        run_steps(frame, self.steps)
