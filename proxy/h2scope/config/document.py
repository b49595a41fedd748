"""YAML or JSON, as people save it, read into a tree that remembers its lines.

Scalars stay text. The model decides what each means, so `off`, `03` and `1.10` are never turned into something else.
"""

import codecs
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from h2scope.config.errors import ConfigError

LARGEST_FILE = 1 << 20
_MOST_NODES = 100_000
_MOST_TEXT = 8 * LARGEST_FILE
_DEEPEST = 32
_NULLS = ("", "~", "null", "Null", "NULL")
# UTF-32's marks begin with UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Node:
    """`value` is text, None, a list of nodes, or a dict from text to nodes."""

    value: Any
    # Such as `rules.yaml:7`, or `--listen`.
    where: str
    # Where each key of a mapping stands.
    key_places: dict[str, str] = field(default_factory=dict)
    # What a relative path in it counts from.
    folder: Path | None = None
    # Nothing at all was written, as opposed to `null`.
    blank: bool = False
    # Nodes and characters, with aliases expanded.
    nodes: int = 1
    text: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.where}: {message}")


def read_file(path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"{path!r} is not a file name") from None


def parse_document(content: bytes, source: str, folder: Path | None = None) -> Node:
    if len(content) > LARGEST_FILE:
        raise ConfigError(f"{source}: the file is larger than 1 MiB")
    text = _decode(content, source)
    try:
        return _TreeBuilder(source, folder).build(text)
    except yaml.YAMLError as error:
        # JSON has a few things that YAML's readers lack, such as surrogate pairs and tabs anywhere.
        try:
            return _TreeBuilder(source, folder).build(_plain_json(text))
        except (ValueError, RecursionError, yaml.YAMLError):
            raise _syntax_error(error, text, source) from None


def _decode(content: bytes, source: str) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and len(content) > 1 and content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return text.removesuffix("\x1a")


def _plain_json(text: str) -> str:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("repeated key")
        return dict(pairs)

    plain = json.dumps(json.loads(text, object_pairs_hook=unique), ensure_ascii=False)
    plain.encode()  # refuses a lone surrogate
    return plain


def _syntax_error(error: yaml.YAMLError, text: str, source: str) -> ConfigError:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = text.encode()[: getattr(error, "position", 0)].count(b"\n") + 1
        return ConfigError(f"{source}:{line}: not valid YAML: it holds a control character")
    number = error.problem_mark.line
    line_text = "".join(text.split("\n")[number : number + 1])
    hint = ""
    if "\t" in line_text[: len(line_text) - len(line_text.lstrip())]:
        hint = "; indent with spaces, not tabs"
    elif line_text.startswith("```"):
        hint = "; remove the Markdown fence"
    elif pasted := [at for at, line in enumerate(text.split("\n")[: number + 1], 1) if "\xa0" in line]:
        hint = f"; line {pasted[-1]} has a no-break space, as text copied from a web page can"
    elif "alias" in (error.context or ""):
        hint = "; a value that begins with * needs quotes"
    elif error.context_mark is not None and error.context_mark.line != number:
        hint = f" ({error.context} that begins on line {error.context_mark.line + 1})"
    return ConfigError(f"{source}:{number + 1}: not valid YAML: {error.problem}{hint}")


class _TreeBuilder:
    """Works from the parser's events, so that depth and aliases are checked before they cost anything."""

    def __init__(self, source: str, folder: Path | None) -> None:
        self._source = source
        self._folder = folder
        self._anchors: dict[str, Node] = {}
        # The collections under way: each with its anchor, and its children so far.
        self._open: list[tuple[Node, str | None, list[Node]]] = []
        self._documents: list[Node] = []

    def build(self, text: str) -> Node:
        for event in yaml.parse(text, Loader=_LOADER):
            where = f"{self._source}:{event.start_mark.line + 1 if event.start_mark else 1}"
            if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org,2002:"):
                raise ConfigError(f"{where}: YAML tags such as {tag!r} are not supported; quote the value")
            if isinstance(event, yaml.ScalarEvent):
                value = None if not event.style and event.value in _NULLS else event.value
                node = Node(value, where, folder=self._folder, blank=not event.value, text=len(event.value))
                self._add(node, event.anchor)
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in self._anchors:
                    raise ConfigError(f"{where}: there is no anchor &{event.anchor}; a glob like *… needs quotes")
                self._add(self._anchors[event.anchor], None)
            elif isinstance(event, yaml.CollectionStartEvent):
                if len(self._open) >= _DEEPEST:
                    raise ConfigError(f"{where}: nested more than {_DEEPEST} deep")
                node = Node({} if isinstance(event, yaml.MappingStartEvent) else [], where)
                self._open.append((node, event.anchor, []))
            elif isinstance(event, yaml.CollectionEndEvent):
                node, anchor, children = self._open.pop()
                self._fill_mapping(node, children) if isinstance(node.value, dict) else node.value.extend(children)
                self._add(node, anchor)
        documents = [document for document in self._documents if document.value is not None]
        if len(documents) > 1:
            raise documents[1].error("a second YAML document begins here; a file holds one")
        return documents[0] if documents else Node(None, f"{self._source}:1")

    def _add(self, node: Node, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = node
        if not self._open:
            self._documents.append(node)
            return
        parent, _, children = self._open[-1]
        children.append(node)
        parent.nodes += node.nodes
        parent.text += node.text
        if parent.nodes > _MOST_NODES or parent.text > _MOST_TEXT:
            raise parent.error("too large once its aliases are expanded")

    def _fill_mapping(self, node: Node, children: list[Node]) -> None:
        merged: list[Node] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise key.error("a key must be a word")
            if key.value in node.key_places:
                raise key.error(f"the key {key.value!r} is repeated; it is also at {node.key_places[key.value]}")
            node.key_places[key.value] = key.where
            if key.value == "<<":
                merged = value.value if isinstance(value.value, list) else [value]
            else:
                node.value[key.value] = value
        for other in merged:
            if not isinstance(other.value, dict):
                raise other.error("`<<` can only merge a mapping")
            node.value = other.value | node.value
            node.key_places = other.key_places | node.key_places
