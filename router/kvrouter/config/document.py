"""Parses YAML into nodes, within limits. Nodes keep each value's spelling and its line."""

from dataclasses import dataclass

import yaml

from kvrouter.errors import InputError

MAX_DEPTH = 64
# With every alias written out. 100,000 client keys take half of it.
MAX_VALUES = 2_000_000
_STANDARD_TAG = "tag:yaml.org,2002:"


class BadLine(InputError):
    """Its message never quotes a value, since a slip of the hand can put a key anywhere."""

    def __init__(self, at: yaml.Node | yaml.Event, problem: str) -> None:
        assert at.start_mark
        super().__init__(f"line {at.start_mark.line + 1}: {problem}")


@dataclass
class _Extent:
    """How large a value is, with its aliases written out."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0


def parse(data: bytes) -> yaml.Node | None:
    """None for an empty file. Raises InputError."""
    try:
        _check_extent(data)
        node: yaml.Node | None = yaml.compose(data, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line.
        line = 1
        if error.problem_mark:
            line += error.problem_mark.line
        raise InputError(f"line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError("it is not text in UTF-8 or UTF-16") from None
    return node


def _check_extent(data: bytes) -> None:
    """From the parser's events, because building the nodes recurses, and aliases multiply them."""
    enclosing = [_Extent()]
    anchored: dict[str | None, _Extent] = {}
    for event in yaml.parse(data, yaml.CSafeLoader):
        tag = getattr(event, "tag", None)
        if tag and not tag.startswith(_STANDARD_TAG):
            raise BadLine(event, "a value that begins with ! needs quotes")
        if isinstance(event, yaml.CollectionStartEvent):
            if len(enclosing) > MAX_DEPTH:
                raise BadLine(event, f"it is nested over {MAX_DEPTH} deep")
            enclosing.append(_Extent(event.anchor))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            ended = enclosing.pop()
        elif isinstance(event, yaml.ScalarEvent):
            ended = _Extent(event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise BadLine(
                    event, "this alias names no earlier value; text that begins with * needs quotes"
                )
            ended = anchored[event.anchor]
        else:
            continue
        anchored[ended.anchor] = ended
        parent = enclosing[-1]
        parent.values += ended.values
        parent.depth = max(parent.depth, ended.depth + 1)
        if parent.depth > MAX_DEPTH + 1:
            raise BadLine(event, f"it is nested over {MAX_DEPTH} deep")
        if parent.values > MAX_VALUES:
            raise BadLine(event, f"it has over {MAX_VALUES:,} values, with its aliases written out")
