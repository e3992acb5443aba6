"""YAML parsing with size limits and no implicit typing, and the matching serializer.

Scalars are parsed as strings, and the schema converts those that are numbers or booleans. YAML's
own rules would read the class `010` as 8, the name `1.10` as 1.1 and the class `no` as False.
"""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from tuner.config.characters import describe_character, find_invisible_padding, is_invisible
from tuner.errors import BadInput, truncate_text
from tuner.redaction import format_one_line

MAX_DEPTH = 20
MAX_NODE_COUNT = 50_000
MAX_SCALAR_LENGTH = 1024
NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"
STRING_TAG = "tag:yaml.org,2002:str"
COMMENT_PATTERN = re.compile(r"(^|[ \t])#.*")


def decode_text(content: bytes) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput("not a UTF-8 text file. Save it as UTF-8.") from None


def parse_yaml(text: str) -> Any:
    """Return nested dicts, lists, strings and None."""
    try:
        _check_events(text)
        return yaml.load(text, _StringLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(
            f"line {line_number}: not valid YAML ({truncate_text(str(error.problem))}). "
            + _get_syntax_hint(text, line_number)
        ) from None
    except yaml.reader.ReaderError as error:
        # `position` is an offset in the UTF-8 encoding.
        line_number = text.encode()[: error.position].count(b"\n") + 1
        character = describe_character(chr(error.character))
        raise BadInput(f"line {line_number}: contains {character}. Delete it.") from None
    except (ValueError, LookupError, AttributeError) as error:
        # PyYAML raises these for a value that contradicts its explicit tag, as in `!!int x`.
        raise BadInput(
            f"has a value that YAML cannot read ({format_one_line(error, 100)})."
        ) from None


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_QuotingDumper, sort_keys=False, allow_unicode=True)


class _StringLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag == NULL_TAG]
        for first_character, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        # No list in the schema may contain None, so `null` in a list is a name.
        for item in node.value:
            if item.tag == NULL_TAG and item.value:
                item.tag = STRING_TAG
        return super().construct_sequence(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # `<<` is YAML's merge operator only as a key.
        for key, _ in node.value:
            if key.value == "<<":
                key.tag = MERGE_TAG
        super().flatten_mapping(node)


class _QuotingDumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if find_invisible_padding(value):
            style = '"'
        return super().represent_scalar(tag, value, style)


@dataclass
class _NodeSize:
    """The size of a node with its aliases expanded, and the keys of a mapping so far."""

    depth: int = 1
    node_count: int = 1
    child_count: int = 0
    keys: set[str] = field(default_factory=set)


def _check_events(text: str) -> None:
    """Check the limits on the event stream, so that parsing stops at the first violation."""
    open_collections: list[tuple[yaml.CollectionStartEvent, _NodeSize]] = []
    anchor_sizes: dict[str | None, _NodeSize] = {}
    node_count = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            start_event, size = open_collections.pop()
            anchor_sizes[start_event.anchor] = size
        elif isinstance(event, yaml.AliasEvent):
            # An undefined alias has no size. The loader reports it.
            size = anchor_sizes.get(event.anchor, _NodeSize())
            node_count += size.node_count
        elif isinstance(event, yaml.NodeEvent):
            size = _NodeSize()
            node_count += 1
        else:
            continue

        assert event.start_mark
        location = f"line {event.start_mark.line + 1}"
        if len(open_collections) + size.depth > MAX_DEPTH:
            raise BadInput(f"{location}: nested more than {MAX_DEPTH} deep. Check the brackets.")
        if node_count > MAX_NODE_COUNT:
            raise BadInput(f"{location}: more than {MAX_NODE_COUNT:,} values. Remove some.")
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event, size))
            # An alias inside its own anchor is infinitely deep.
            anchor_sizes[event.anchor] = _NodeSize(depth=MAX_DEPTH)
            continue
        if isinstance(event, yaml.ScalarEvent):
            _check_scalar(event, location)
        if open_collections:
            _add_child(*open_collections[-1], event, size, location)


def _add_child(
    parent_event: yaml.Event, parent: _NodeSize, event: yaml.Event, size: _NodeSize, location: str
) -> None:
    is_key = isinstance(parent_event, yaml.MappingStartEvent) and parent.child_count % 2 == 0
    if is_key and isinstance(event, yaml.ScalarEvent):
        # PyYAML would silently keep the last value.
        if event.value in parent.keys:
            key = truncate_text(event.value)
            raise BadInput(f"{location}: '{key}' is given twice. Remove one.")
        parent.keys.add(event.value)
    parent.child_count += 1
    parent.node_count += size.node_count
    parent.depth = max(parent.depth, size.depth + 1)


def _check_scalar(event: yaml.ScalarEvent, location: str) -> None:
    if len(event.value) > MAX_SCALAR_LENGTH:
        raise BadInput(
            f"{location}: '{truncate_text(event.value)}' is longer than "
            f"{MAX_SCALAR_LENGTH:,} characters. Shorten it."
        )
    padding = find_invisible_padding(event.value)
    is_quoted = bool(event.style)
    if padding and not is_quoted:
        raise BadInput(
            f"{location}: '{truncate_text(event.value)}' begins or ends with the invisible "
            f"character {describe_character(padding)}. Delete it, or quote the text."
        )


def _get_syntax_hint(text: str, error_line_number: int) -> str:
    """Name the last invisible character up to the error: the parser often fails a line later."""
    lines = text.split("\n")[:error_line_number]
    for line_number, line in reversed(list(enumerate(lines, 1))):
        for column, character in enumerate(COMMENT_PATTERN.sub("", line), 1):
            if is_invisible(character):
                return (
                    f"Line {line_number}, column {column} has the invisible character "
                    f"{describe_character(character)}. Delete it, or replace it with a space."
                )
    return "Check brackets and quotes, and indent with spaces."
