"""Publishes each call of a graph that torch.compile has made, with a description of that graph.

Dynamo's graph is read just before the compiler gets it, and is not changed. So the kernels and the
compile cache are those of a job with no probe.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate, map_arg

from .. import torch_compat
from ..protocol.debug_log import tolerated
from ..replacing import Function, after_import, replace_method
from .events import Topic

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_PLACE = re.compile(r'File "(.*)", line (\d+), in (\S+)')


class Outline(NamedTuple):
    """Stands for a tensor. With dynamic shapes, a size may be a formula."""

    dtype: torch.dtype
    shape: tuple[Any, ...]


@dataclass(eq=False)
class GraphNode:
    name: str
    kind: str  # as torch.fx has it, such as "placeholder" or "call_function"
    target: Any  # a function, a method's name, a module, or the Graph of a checkpointed part
    args: Any  # with a GraphNode for each result of another
    kwargs: Any
    result: Any  # with an Outline for each tensor
    places: list[tuple[str, int, str]]  # each frame's file, line and function, outermost first
    has_integers: bool  # in its result
    reads_integers: bool
    is_dead: bool  # nothing uses its result, so the compiler may drop it


@dataclass(eq=False)
class Graph:
    nodes: list[GraphNode]
    is_inductor: bool = True  # or any other compiler that does not run torch's own kernels
    inputs: list[GraphNode] = field(init=False)
    tables: set[GraphNode] = field(init=False)  # those that meet an integer in some op
    # The inputs, with their positions, that tell more than the graph does. Few weights do.
    telling: list[tuple[int, GraphNode]] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = [node for node in self.nodes if node.kind == "placeholder"]
        lookups = (node for node in self.nodes if node.reads_integers)
        self.tables = {each for node in lookups for each in node.args if type(each) is GraphNode}
        self.telling = [
            (position, node)
            for position, node in enumerate(self.inputs)
            if node.has_integers or node in self.tables or not _has_fixed_shape(node)
        ]


def _has_fixed_shape(node: GraphNode) -> bool:
    return isinstance(node.result, Outline) and all(type(size) is int for size in node.result.shape)


class GraphCall(NamedTuple):
    graph: Graph
    args: tuple[Any, ...]
    on_device: bool


graph_starting: Topic[GraphCall] = Topic()
compile_called: Topic[None] = Topic()


@functools.cache
def hook_compile() -> None:
    def publish_and_compile(compile_model: Function, *args: Any, **options: Any) -> Any:
        compile_called.publish(None)
        return compile_model(*args, **options)

    replace_method(torch, "compile", publish_and_compile)


def hook_graphs() -> None:
    def cover(module: Any) -> None:
        with tolerated("follow compiled graphs"):
            replace_method(module.OutputGraph, "call_user_compiler", _compile)

    after_import(torch_compat.GRAPH_MAKER, cover)


def _compile(compile_graph: Function, maker: Any, module: Any, *args: Any, **options: Any) -> Any:
    graph = None
    with tolerated("read a compiled graph"):
        # What is exported or precompiled must be the compiler's own object.
        if not maker.export and getattr(maker, "package", None) is None:
            graph = _describe(module)
            graph.is_inductor = torch_compat.backend_name(maker) not in ("eager", "aot_eager")
    compiled: Callable[..., Any] = compile_graph(maker, module, *args, **options)
    if graph is None or not any(node.has_integers for node in graph.nodes):
        return compiled
    described, on_device = graph, None

    def call(*inputs: Any, **keywords: Any) -> Any:
        nonlocal on_device
        if on_device is None:  # inputs on other devices would get another graph
            on_device = any(isinstance(each, Tensor) and not each.is_cpu for each in inputs)
        graph_starting.publish(GraphCall(described, inputs, on_device))
        return compiled(*inputs, **keywords)

    return call


def _describe(module: Any) -> Graph:
    used: set[Any] = set()
    for node in reversed(module.graph.nodes):
        if node.op == "output" or _may_write(node) or not used.isdisjoint(node.users):
            used.add(node)
    nodes: dict[Any, GraphNode] = {}
    described: Callable[[Any], Any] = nodes.__getitem__
    for node in module.graph.nodes:
        target, dtypes = node.target, list[torch.dtype]()
        if node.op in ("get_attr", "call_module"):
            target = _attribute(module, target)
        result = _outlined(node.meta.get("example_value"), dtypes)
        nodes[node] = GraphNode(
            node.name,
            node.op,
            target,
            map_arg(node.args, described),
            map_arg(node.kwargs, described),
            result,
            [(file, int(n), name) for file, n, name in _PLACE.findall(node.stack_trace or "")],
            has_integers=any(dtype in INTEGERS for dtype in dtypes),
            reads_integers=any(nodes[each].has_integers for each in node.all_input_nodes),
            is_dead=node not in used,
        )
    return Graph(list(nodes.values()))


def _attribute(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    if isinstance(module, torch.fx.GraphModule):
        return _describe(module)
    return None if isinstance(module, Tensor) else module


def _may_write(node: Any) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    is_operator = getattr(node.target, "__module__", "") == "_operator"
    is_in_place = name.startswith(("i", "setitem")) if is_operator else name.endswith("_")
    return is_in_place or "out" in node.kwargs or node.meta.get("example_value") is None


def _outlined(example: Any, dtypes: list[torch.dtype]) -> Any:
    def outline(value: Any) -> Any:
        if isinstance(value, Tensor):
            dtypes.append(value.dtype)
            return Outline(value.dtype, tuple(map(outline, value.shape)))
        # The formula, since to compare or convert the size itself would add a guard to the graph.
        if isinstance(value, torch.SymInt):
            return value.node.expr
        return value if isinstance(value, int) else None

    return map_aggregate(tuple(example) if isinstance(example, torch.Size) else example, outline)
