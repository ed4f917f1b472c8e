"""Rewrites a template's `loop.first` and the like as arithmetic on a counter.

Jinja's loop object is written in Python, and takes a third of the time that a long chat takes to render.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, repeat

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

FILTER = "kvrouter_numbered"
_INDEX, _LENGTH = "kvrouter_index", "kvrouter_length"


def numbered(items: Iterable[object]) -> Iterator[tuple[int, int, object]]:
    items = list(items)
    return zip(count(), repeat(len(items)), items, strict=False)


def _read(name: str) -> nodes.Expr:
    return nodes.Name(name, "load")


def _equals(left: nodes.Expr, right: nodes.Expr) -> nodes.Expr:
    return nodes.Compare(left, [nodes.Operand("eq", right)])


_POSITIONS: dict[str, Callable[[], nodes.Expr]] = {
    "index0": lambda: _read(_INDEX),
    "index": lambda: nodes.Add(_read(_INDEX), nodes.Const(1)),
    "length": lambda: _read(_LENGTH),
    "first": lambda: _equals(_read(_INDEX), nodes.Const(0)),
    "last": lambda: _equals(nodes.Add(_read(_INDEX), nodes.Const(1)), _read(_LENGTH)),
}


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"


def _count_uses(node: nodes.Node) -> int:
    return sum(map(_is_loop, node.find_all(nodes.Name)))


class _Positions(NodeTransformer):
    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return _POSITIONS[node.attr]() if _is_loop(node.node) else self.generic_visit(node)


class _Loops(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)  # inner loops first: whatever `loop` they leave is this one's
        if any(map(_count_uses, node.body)):
            node.body = [_Positions().visit(part) for part in node.body]
            counters = nodes.Name(_INDEX, "store"), nodes.Name(_LENGTH, "store")
            node.target = nodes.Tuple([*counters, node.target], "store")
            node.iter = nodes.Filter(node.iter, FILTER, [], [], None, None)
        return node


def with_counters(tree: nodes.Template) -> nodes.Template:
    """A template that does anything else with `loop` is left as it is."""
    reads = sum(_is_loop(each.node) and each.attr in _POSITIONS for each in tree.find_all(nodes.Getattr))
    loops = tree.find_all(nodes.For)
    if reads == _count_uses(tree) and not any(
        each.recursive or (each.test and _count_uses(each)) for each in loops
    ):
        _Loops().visit(tree).set_environment(tree.environment)
    return tree
