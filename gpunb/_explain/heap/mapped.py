"""Finds the variables that hold weights in mapped files, which are in no block of the census."""

from gpunb._explain.heap.classes import class_name
from gpunb._explain.heap.graph import HeapGraph
from gpunb._reports.holders import MappedWeights


def find_mapped_weights(graph: HeapGraph, variables: dict[str, int]) -> list[MappedWeights]:
    """Each weight is put down to one variable: a model if one has it, and not its optimiser or a loss."""
    weights = {
        node: found
        for node, blocks in graph.walk.in_files.items()
        if (found := graph.mapped_weights.intersection(blocks))
    }
    rows, named = [], set[int]()
    candidates = []
    for name, node in variables.items() if weights else ():
        graph.check_steps()
        owners = weights.keys() & graph.index.reach([node])
        if sizes := {block.key: block.size for owner in owners for block in weights[owner]}:
            is_model = any(each.open_model(graph.objects[node]) for each in graph.inspectors)
            candidates.append((is_model, sum(sizes.values()), name, sizes))
    for _, _, name, sizes in sorted(candidates, key=lambda each: each[:2], reverse=True):
        if size := sum(sizes[key] for key in sizes.keys() - named):
            rows.append(MappedWeights(name, size, class_name(graph.objects[variables[name]])))
            named.update(sizes)
    return sorted(rows, key=lambda each: -each.bytes)
