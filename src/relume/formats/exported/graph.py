"""The XML of an exported model: its nodes and their edges."""

from dataclasses import dataclass, field
from xml.parsers import expat

from relume.formats.files import ModelFile, quoted
from relume.types.errors import ModelError

MAX_XML_BYTES = 1 << 26  # a dense model has about 100 kB a layer
MAX_NODES = 1 << 18
MAX_ELEMENTS = 1 << 22
MAX_DEPTH = 32
_VERSIONS = ("10", "11")

# How deep an element lies: net > layers > layer > output > port > dim. The body of a loop lies deeper, and is skipped.
_NET, _LAYER, _PART, _DIMENSION = 1, 3, 4, 6
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


@dataclass(eq=False, repr=False, slots=True)
class Node:
    name: str
    type: str
    settings: dict[str, str] = field(default_factory=dict)
    inputs: list["Node"] = field(default_factory=list)  # in the order of their ports
    users: list["Node"] = field(default_factory=list)
    new_shape: list[str] | None = None  # of a node that only changes its input's shape

    def __repr__(self) -> str:
        return f"{quoted(self.type)} node {quoted(self.name)}"

    def flag(self, setting: str) -> bool:
        return self.settings.get(setting, "false").lower() in ("true", "1")


@dataclass(frozen=True, slots=True)
class Graph:
    xml: ModelFile
    constants: ModelFile  # the .bin
    nodes: list[Node]  # each after its inputs
    notes: dict[str, str]  # what the exporter says about the whole, such as a tokenizer's chat template

    @property
    def has_awq(self) -> bool:
        return self.notes.get("awq") == "True"

    def not_understood(self, node: Node, where: str) -> ModelError:
        return ModelError(
            f"{self.xml.name} has a {node!r} {where}, which Relume does not understand; export the model with only "
            "its weights compressed, to int4 or int8, or use the original model"
        )


def read_graph(xml: ModelFile, constants: ModelFile) -> Graph:
    """Either file may be in memory. No constant is read."""
    if not xml.content[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<?xml"):
        xml.refuse_failed_download()
    if xml.size > MAX_XML_BYTES:
        raise _over_limit(xml, f"{MAX_XML_BYTES >> 20} MiB")
    if constants.content:  # of a model on the hub, nothing may have been read
        constants.refuse_failed_download()
    reader = _Reader(xml)
    return Graph(xml, constants, reader.read(), reader.notes)


def _over_limit(xml: ModelFile, limit: str) -> ModelError:
    return ModelError(f"{xml.name} is over the limit of {limit} for an exported graph; use the original model")


class _Reader:
    """Keeps only what it needs as the elements pass, so no tree is built."""

    def __init__(self, xml: ModelFile) -> None:
        self._xml = xml
        self.notes: dict[str, str] = {}
        self._nodes: dict[str, Node] = {}  # by id
        self._edges: list[tuple[int, str, str]] = []  # the port that each goes to, and the ids of its two ends
        self._node = Node("", "")  # the latest
        self._shape: list[str] | None = None  # while the elements are those of a new shape
        self._depth = self._elements = 0
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.StartDoctypeDeclHandler = self._refuse_doctype

    def read(self) -> list[Node]:
        try:
            self._parser.Parse(self._xml.content[:], True)
        except KeyError as error:
            raise self._xml.damaged(f"an element in line {self._parser.CurrentLineNumber} lacks {error}") from None
        except (expat.ExpatError, LookupError, ValueError) as error:  # the last two also for a strange encoding
            raise self._xml.damaged(f"it is not a valid graph in XML ({error!s:.100})") from None
        places = {name: place for place, name in enumerate(self._nodes)}
        for port, source, target in sorted(self._edges):
            if not places.get(source, MAX_NODES) < places.get(target, -1):
                raise self._xml.damaged(f"its edge from layer {quoted(source)} leads to no later layer")
            if port != len(self._nodes[target].inputs):  # or its other inputs would be taken for this one
                raise self._xml.damaged(f"its layer {quoted(target)} does not have one edge to each of its inputs")
            self._nodes[target].inputs.append(self._nodes[source])
            self._nodes[source].users.append(self._nodes[target])
        return list(self._nodes.values())

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth = depth = self._depth + 1
        self._elements += 1
        if depth > MAX_DEPTH:
            raise _over_limit(self._xml, f"{MAX_DEPTH} nested elements")
        if depth == _NET:
            self._check_root(tag, attributes.get("version"))
        elif depth == _DIMENSION:
            if self._shape is not None and tag == "dim":
                self._shape.append("")
                self._parser.CharacterDataHandler = self._add_digits
        elif depth == _PART:
            self._shape = self._node.new_shape if tag == "output" else None
            if tag == "data":
                self._node.settings = attributes
        elif depth == _LAYER:
            if tag == "edge":
                self._edges.append((int(attributes["to-port"]), attributes["from-layer"], attributes["to-layer"]))
            elif "value" in attributes:
                self.notes[attributes.get("name", tag)] = attributes["value"]
            self._node = self._add_node(attributes) if tag == "layer" else Node("", "")
        elif tag == "awq":  # among the notes on compression, which lie deeper than the others
            self.notes[tag] = attributes.get("value", "")
        if self._elements > MAX_ELEMENTS:
            raise _over_limit(self._xml, f"{MAX_ELEMENTS:,} elements")

    def _end(self, tag: str) -> None:
        self._depth -= 1
        if self._shape:
            self._parser.CharacterDataHandler = None

    def _add_digits(self, text: str) -> None:
        if self._shape and len(self._shape[-1]) < 100:
            self._shape[-1] += text

    def _add_node(self, attributes: dict[str, str]) -> Node:
        kind = attributes["type"]
        node = Node(attributes["name"], kind, new_shape=[] if kind in _RESHAPES else None)
        if self._nodes.setdefault(attributes["id"], node) is not node:
            raise self._xml.damaged(f"two layers have the id {quoted(attributes['id'])}")
        if len(self._nodes) > MAX_NODES:
            raise _over_limit(self._xml, f"{MAX_NODES:,} nodes")
        return node

    def _check_root(self, tag: str, version: str | None) -> None:
        if tag != "net":
            raise self._xml.damaged("it is XML, but no OpenVINO graph")
        if version not in _VERSIONS:
            raise ModelError(
                f"{self._xml.name} has version {quoted(version)} of OpenVINO's format, and Relume reads "
                f"{' and '.join(_VERSIONS)}; use the original model"
            )

    def _refuse_doctype(self, *declaration: object) -> None:
        """Entities, which could expand without end or name other files, can be declared nowhere else."""
        raise self._xml.damaged("it has a DOCTYPE, which no exported graph has")
