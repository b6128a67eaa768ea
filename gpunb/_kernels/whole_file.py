"""Compiles the kernels of a file that also holds host code or templates."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpunb._kernels.code.nvrtc import (
    NAME_MAP,
    SOURCE_NAME,
    CompilerError,
    Complaint,
    Source,
    compile_for_checking,
    foreseen_options,
    summary,
)
from gpunb._kernels.code.program import Program
from gpunb._kernels.errors import KernelCompileError
from gpunb._kernels.host.device_code import device_code, launches_in
from gpunb._kernels.host.launches import HostLaunch, find_launches
from gpunb._kernels.host.outline import Declaration, Outline, words_in
from gpunb._kernels.host.preprocessor import Preprocessed
from gpunb._kernels.host.templates import MAX_INSTANCES, Instance, instances, qualified_name
from gpunb._kernels.loaded import (
    NAME_THE_INSTANCE,
    LoadedKernel,
    SkippedKernel,
    base_name,
    compile_programs,
    listed,
)

_MAX_ATTEMPTS = 12


@dataclass(eq=False)
class _Candidate:
    """A kernel with its overloads, or a template with the instances to try."""

    declarations: list[Declaration]
    launches: list[HostLaunch]
    #: For a template. If the first choice does not compile, the next is tried.
    choices: list[list[Instance]]

    @property
    def name(self) -> str:
        return qualified_name(self.declarations[0])

    @property
    def instances(self) -> list[Instance]:
        return self.choices[0][:MAX_INSTANCES] if self.choices else []


class WholeFile:
    """Leaves out the host code, and then whatever else the compiler refuses."""

    def __init__(self, source: Source, includer: Path | None, for_search: bool, done: set[str]) -> None:
        self.skipped: list[SkippedKernel] = []
        self._source, self._for_search = source, for_search
        self._outline = Outline(Preprocessed(source, includer))
        #: Types, constants and operators that did not compile. A kernel that needs one will not either.
        self._refused: dict[Declaration, Complaint] = {}
        own = self._kernels_of_header() if includer else self._outline.kernels
        names = dict.fromkeys(qualified_name(each) for each in own if each.name not in done)
        if source.name:
            asked = source.name.partition("<")[0].strip()
            names = {name: None for name in names if f"::{name}".endswith(f"::{asked.lstrip(':')}")}
        launches = find_launches(self._outline) if names else []
        self.skipped += [] if source.name or done else map(self._unread, self._outline.unread)
        self._candidates = [each for name in names for each in self._candidate(name, launches)]

    def compile(self) -> list[LoadedKernel]:
        attempts = _MAX_ATTEMPTS
        while self._candidates:
            kept = self._kept()
            used = set[str]().union(*(each.words for each in kept))
            options = foreseen_options(used, {name for each in kept for name in each.names})
            if self._for_search and any(word.startswith("curand") for word in used):
                options.append("--pre-include=gpunb_random.h")
            if self._for_search and any(each.is_texture for each in kept):
                options.append("--pre-include=gpunb_textures.h")
            source = replace(
                self._source,
                options=(*self._source.options, *options),
                code=device_code(self._outline, kept, self._for_search),
                instances=tuple(each.name for candidate in self._candidates for each in candidate.instances),
            )
            try:
                return list(self._loaded(compile_programs(source)))
            except CompilerError as error:
                if not (attempts := attempts - 1) or not self._give_way(error.complaints):
                    reason = self._explained(error.complaints) if error.complaints else str(error)
                    raise KernelCompileError(reason) from None
        return []

    def why_no_kernel(self, refusal: CompilerError | None) -> str:
        outline, name = self._outline, self._source.name
        if name and outline.kernels:
            names = listed([*dict.fromkeys(map(qualified_name, outline.kernels))])
            return f"`{name}` does not name a __global__ function in this source. It has {names}."
        if refusal and any("threadIdx" in each.words for each in outline.declarations):
            return self._explained(refusal.complaints)
        return f"The source has no __global__ function.{self._missing_headers()}"

    def _kernels_of_header(self) -> list[Declaration]:
        """Its own, or else those of the including file that call its functions."""
        outline = self._outline
        own = {each for each in outline.declarations if outline.source.place(each.start)[0] == SOURCE_NAME}
        functions = {each for each in own if each.function or each.members}
        return [each for each in outline.kernels if each in own] or [
            each for each in outline.kernels if functions & outline.needed_by([each])
        ]

    def _unread(self, kernel: Declaration) -> SkippedKernel:
        name = f"the kernel at line {self._outline.source.place(kernel.start)[1]}"
        code = device_code(self._outline, self._outline.needed_by([kernel]), without_launches=False)
        try:
            compile_for_checking(replace(self._source, code=code))
        except CompilerError as error:
            return SkippedKernel(name, self._explained(error.complaints))
        return SkippedKernel(
            name, f"The declaration of {name} could not be read. Put it in a file with no host code."
        )

    def _candidate(self, name: str, launches: list[HostLaunch]) -> Iterator[_Candidate]:
        declared = self._outline.named[base_name(name)]
        declarations = [each for each in declared if each.side == "kernel" and qualified_name(each) == name]
        own = [each for each in launches if each.kernel == base_name(name)]
        choices = []
        if any(each.template_parameters for each in declarations):
            choices = [instances(declarations, own, guess) for guess in ("float", "int")]
            if "<" in (self._source.name or ""):
                asked = f"{name}<{(self._source.name or '').partition('<')[2]}"
                same = [each for choice in choices for each in choice if each.name.split() == asked.split()]
                choices = [[Instance(asked, same[0].launches if same else ())]]
            elif not self._for_search:
                choices = [[each for each in choices[0] if not each.guessed]]
            elif choices[0] == choices[1]:
                del choices[1]
            if not choices[0]:
                self.skipped.append(SkippedKernel(name, f"`{name}` is a template. {NAME_THE_INSTANCE}", True))
                return
        yield _Candidate(
            [d for d in declarations if not d.node or d.node.type != "template_instantiation"], own, choices
        )

    def _needs(self, candidate: _Candidate) -> set[Declaration]:
        named = [word for each in candidate.instances for word in words_in(each.name)]
        return self._outline.needed_by(candidate.declarations, named)

    def _kept(self) -> set[Declaration]:
        # Operators and `using namespace` work unnamed, and the caller may set any `__constant__` variable.
        unnamed = [
            each
            for each in self._outline.declarations
            if (each.side == "device" and not each.function)
            or (each.side in ("device", "common") and not each.name)
            if each not in self._refused and "static_assert" not in each.words
        ]
        return (
            self._outline.needed_by(unnamed).union(*map(self._needs, self._candidates)) - self._refused.keys()
        )

    def _give_way(self, complaints: Sequence[Complaint]) -> bool:
        """Drops what the complaints are about. False if they are about nothing that can be dropped."""
        needs = {candidate: self._needs(candidate) for candidate in self._candidates}
        blamed: dict[_Candidate, list[Complaint]] = {}
        refused = len(self._refused)
        for complaint in complaints:
            at = [each for place in complaint.places for each in self._outline.at(*place)]
            code = [each for each in at if each.side in ("kernel", "device")]
            named = complaint.code if complaint.places[0][0] == NAME_MAP else complaint.outermost
            guilty = [each for each in needs if re.search(rf"\b{each.declarations[0].name}\s*[<(]", named)]
            guilty = guilty or [each for each, needed in needs.items() if needed.intersection(code)]
            for candidate in guilty:
                blamed.setdefault(candidate, []).append(complaint)
            if not guilty:
                self._refused.update({each: complaint for each in at if each.side != "host"})
        if len(self._refused) > refused:  # Their errors may have caused the others.
            return True
        for candidate, own in blamed.items():
            if len(candidate.choices) > 1:
                del candidate.choices[0]
                continue
            causes = [complaint for each, complaint in self._refused.items() if each in needs[candidate]]
            is_guess = any(each.guessed for each in candidate.instances)
            reason = self._explained([*causes[:1], *own], NAME_THE_INSTANCE * is_guess)
            self.skipped.append(SkippedKernel(candidate.name, reason, is_guess))
            self._candidates.remove(candidate)
        return bool(blamed)

    def _explained(self, complaints: Sequence[Complaint], advice: str = "") -> str:
        """Ten lines at most."""
        undefined = [
            name for each in complaints for name in re.findall(r'identifier "(\w+)" is und', each.message)
        ]
        on_host = [d for name in undefined for d in self._outline.named.get(name, []) if d.side == "host"]
        if on_host:
            marks = "__device__" if on_host[0].function else "const, __device__ or __constant__"
            advice = f"`{on_host[0].name}` is host code, which a kernel cannot use. Mark it {marks}."
        elif undefined and undefined[0].isupper():
            advice = f"If the build defines `{undefined[0]}`, give it as -D{undefined[0]}=VALUE."
        elif any("kernel launch from" in each.message for each in complaints):
            advice = (
                "A launch from a kernel cannot be run. Give no launch, and the rest is checked without it."
            )
        return (
            f"The kernel did not compile. {advice}".strip()
            + f"\n{summary(complaints)}{self._missing_headers()}"
        )

    def _missing_headers(self) -> str:
        found = self._outline.source.missing
        missing = listed(sorted(found, key=lambda name: not found[name]))
        return f"\nHeaders not found: {missing}. If the kernel needs one, give its folder with -I." * bool(
            missing
        )

    def _loaded(self, programs: list[Program]) -> Iterator[LoadedKernel]:
        for candidate in self._candidates:
            needed, remarks = self._needs(candidate), []
            if own := [name for name, is_quoted in self._outline.source.missing.items() if is_quoted]:
                remarks.append(f"Compiled without headers that were not found: {listed(own)}.")
            if self._for_search and any(any(launches_in(each)) for each in needed):
                remarks.append("The launches that this kernel makes were not followed.")
            if others := [each.name for choice in candidate.choices[:1] for each in choice[MAX_INSTANCES:]]:
                remarks.append(f"Other instances were not checked: {listed(others)}. Ask for one by name.")
            for instance in candidate.instances:
                guessed = [f"Guessed, as the file does not give them: {', '.join(instance.guessed)}."]
                for program in (each for each in programs if each.name == instance.name):
                    yield LoadedKernel(program, instance, (*guessed * bool(instance.guessed), *remarks))
            for program in programs if not candidate.choices else []:
                scoped = all(each in program.symbol for each in candidate.declarations[0].namespace)
                if program.name == base_name(candidate.name) and (scoped or program.symbol == program.name):
                    fitting = [
                        each for each in candidate.launches if len(each.arguments) <= len(program.parameters)
                    ]
                    programs = [each for each in programs if each is not program]
                    yield LoadedKernel(program, Instance(program.name, tuple(fitting)), tuple(remarks))
