"""Chooses which instances of a template kernel to check."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpunb._kernels.host.formulas import Number, Term, Unknown, substitute
from gpunb._kernels.host.launches import HostLaunch
from gpunb._kernels.host.outline import Declaration
from gpunb._kernels.host.syntax import child, children, plain_name, template_arguments, text_of
from gpunb._kernels.host.values import SIZE_OF_GUESSED_TYPE

MAX_INSTANCES = 3

_USUAL_BLOCK = 256
#: By the parameter's name: a guess for kernels of one dimension, and one for those of more.
_NUMBERS = {
    r"items|per_?thread|vec|unroll|^t[mn]$": (4, 4),
    r"warp_?size|^warp$": (32, 32),
    r"radius|halo|stages|^k$": (2, 2),
    r"^bk$|warps|rows": (8, 8),
    r"^b[mn]$": (32, 32),
    r"threads": (128, 128),
    r"block|size": (128, 16),
    r"": (32, 16),
}


@dataclass(frozen=True)
class Instance:
    #: Such as ``ns::reduce<float, 256>``.
    name: str
    launches: tuple[HostLaunch, ...] = ()
    #: The template parameters that the file gives no value for, and how many of them are numbers.
    guessed: tuple[str, ...] = ()
    guessed_numbers: int = 0


def qualified_name(kernel: Declaration) -> str:
    return "::".join((*kernel.namespace, kernel.name))


def instances(
    declarations: Sequence[Declaration], launches: Sequence[HostLaunch], guessed_type: str
) -> list[Instance]:
    """Those that the file launches, instantiates or specialises, or else guesses; the most telling first.

    ``declarations`` are all those of one kernel. ``guessed_type`` stands in for each type that is not known.
    """
    kernel = next(each for each in declarations if each.template_parameters)
    definition = next((each for each in declarations if each.body and each.template_parameters), kernel)
    found = [each for launch in launches for each in _filled(kernel, definition, launch, guessed_type)]
    for declaration in declarations:
        if written := template_arguments(child(declaration.function, "declarator")):
            found.append(Instance(f"{qualified_name(kernel)}<{', '.join(map(text_of, written))}>"))
    by_name: dict[str, Instance] = {}
    for instance in found or _filled(kernel, definition, None, guessed_type):
        known = by_name.setdefault(instance.name, replace(instance, launches=()))
        by_name[instance.name] = replace(known, launches=known.launches + instance.launches)
    waiting, chosen = sorted(by_name.values(), key=_oddness), list[Instance]()
    while waiting and len(chosen) < MAX_INSTANCES:
        seen = {argument for each in chosen for argument in enumerate(re.split("[<,>]", each.name))}
        chosen.append(
            max(
                waiting,
                key=lambda each: (
                    _oddness(each) < 2.5,
                    len({*enumerate(re.split("[<,>]", each.name))} - seen),
                ),
            )
        )
        waiting.remove(chosen[-1])
    return chosen + waiting


def _oddness(instance: Instance) -> float:
    """How far its block is from the usual size, in doublings."""
    extents = instance.launches[0].block if instance.launches else ()
    if not extents or not isinstance(extents[0], int):
        return 0
    return abs(math.log2(max(math.prod(each for each in extents if isinstance(each, int)), 1) / _USUAL_BLOCK))


def _filled(
    kernel: Declaration, definition: Declaration, launch: HostLaunch | None, guessed_type: str
) -> Iterator[Instance]:
    """One instance, or two if a ``bool`` is guessed."""
    is_flat = not re.search(r"threadIdx\s*\.\s*y", definition.code)
    for truth in ("true", "false"):
        arguments, guessed, numbers, has_flag = list[str](), list[str](), 0, False
        values: dict[str, Number] = {SIZE_OF_GUESSED_TYPE.name: 4}
        for index, parameter in enumerate(definition.template_parameters):
            written = launch.template_arguments if launch else ()
            given: Term | str | None = written[index] if index < len(written) else None
            declarator, kind = child(parameter, "declarator"), text_of(child(parameter, "type"))
            name = plain_name(declarator) if kind else text_of(next(iter(children(parameter)), None))
            if index >= len(written):
                given = definition.deduced(parameter, launch.argument_types if launch else ())
                if given is None and re.match("optional|variadic", kernel.template_parameters[index].type):
                    break
            if isinstance(given, Term):
                given = substitute(given, values)
            if isinstance(given, str | Number):
                arguments.append(_written(given, kind))
                continue
            guessed.append(name)
            if kind == "bool":
                arguments.append(truth)
                has_flag = True
            elif kind:
                number = next(pair for sign, pair in _NUMBERS.items() if re.search(sign, name, re.I))[
                    not is_flat
                ]
                values |= {given.name: number} if isinstance(given, Unknown) else {}
                arguments.append(_written(number if _is_integer(kind) else 0, kind))
                numbers += 1
            else:
                arguments.append("int" if re.search("index|idx|size|offset", name, re.I) else guessed_type)
        launches = (launch.given(values),) if launch else ()
        yield Instance(f"{qualified_name(kernel)}<{', '.join(arguments)}>", launches, tuple(guessed), numbers)
        if not has_flag:
            return


def _is_integer(kind: str) -> bool:
    return bool(re.search(r"int|unsigned|long|short|char|size_t|auto", kind))


def _written(value: str | Number, kind: str) -> str:
    if isinstance(value, str):
        return value
    if kind == "bool":
        return "true" if value else "false"
    return str(int(value)) if _is_integer(kind) or not kind else f"({kind}){int(value)}"
