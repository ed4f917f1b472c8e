"""Whether a template takes a message's content as a list of parts or as one string.

vLLM guesses this from the template's syntax tree. Equal tokens need the same guess, right or wrong.
"""

from collections.abc import Iterator

from jinja2 import nodes


def loops_over_content(tree: nodes.Template) -> bool:
    lists = _names_for_messages(tree)
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_dotted(loop.target)}.content" for loop in loops if _dotted(loop.iter) in lists}
    if any(_dotted(loop.iter) in contents for loop in loops):
        return True

    # A loop over a bare name counts if it is a macro's parameter that is given a message's content,
    # or, outside macros, if the name is `content`.
    names = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        given = {name for name, value in _arguments(tree, macro) if _dotted(value) in contents}
        names |= {id(loop): given for loop in macro.find_all(nodes.For)}
    return any(isinstance(loop.iter, nodes.Name) and loop.iter.name in names[id(loop)] for loop in loops)


def _names_for_messages(tree: nodes.Template) -> set[str]:
    """The variables that are set from `messages`, directly or through one another."""
    names = {"messages"}
    aliases = list(_aliases(tree))
    while True:
        found = {name for name, value in aliases if _dotted(value) in names}
        if found <= names:
            return names
        names |= found


def _dotted(node: nodes.Node | None) -> str:
    """The variable behind an expression: `m['content'][1:] | list` gives "m.content". Otherwise, "?"."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=key):
            return f"{name}.{key}"
        case nodes.Getattr(node=nodes.Name(name=name), attr=key):
            return f"{name}.{key}"
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=str(key))):
            return f"{name}.{key}"
        case nodes.Filter(node=inner) | nodes.Test(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _dotted(inner)
    return "?"


def _aliases(tree: nodes.Template) -> Iterator[tuple[str, nodes.Node]]:
    """Each assignment's name and value, with `set ns = namespace(a=b)` read as `set ns.a = b`."""
    for assign in tree.find_all(nodes.Assign):
        name = _dotted(assign.target)
        if name == "?":
            continue
        yield name, assign.node
        if isinstance(assign.node, nodes.Call) and _dotted(assign.node.node) == "namespace":
            yield from ((f"{name}.{keyword.key}", keyword.value) for keyword in assign.node.kwargs)


def _arguments(tree: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, nodes.Node]]:
    """Each parameter's name and value, over all calls of the macro."""
    for call in tree.find_all(nodes.Call):
        if _dotted(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)
