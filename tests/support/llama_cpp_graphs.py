"""Reads from the pinned llama.cpp's source what each architecture's graph offers a trained head."""

import re
import sys
from functools import cache
from pathlib import Path

SOURCE = Path(sys.prefix, "share/llama.cpp")


def _classes():
    """Maps each architecture's name in a GGUF to its C++ class."""
    names = re.findall(r'\{ (LLM_ARCH_\w+), +"([^"]+)"', _read("src/llama-arch.cpp"))
    made = dict(
        re.findall(r"case (LLM_ARCH_\w+):\s+return new (\w+)\(", _read("src/llama-model.cpp"))
    )
    return {name: made[constant] for constant, name in names if constant in made}


@cache
def _read(name):
    return (SOURCE / name).read_text()


@cache
def _definitions():
    """Maps each function in src/models, by its name without template arguments, to its text."""
    found = {}
    for path in (SOURCE / "src/models").glob("*.cpp"):
        for match in re.finditer(r"(?ms)^\w[^\n(]*?\(.*?^}", path.read_text()):
            head = re.sub(r"<[^<>]*>", "", match[0].partition("(")[0]).split()[-1]
            found[head] = found.get(head, "") + match[0]
    return found


@cache
def _declaration(name):
    """Returns a class's base and its body."""
    pattern = rf"(?ms)^struct {name} : public (\w+) \{{(.*?)^}};"
    match = re.search(pattern, _read("src/models/models.h"))
    return match.groups() if match else (None, "")


def _graph(name, graph):
    """The methods of the graph that a class has, borrows or inherits."""
    base, body = _declaration(name)
    if borrowed := re.search(rf"using {graph} = (\w+)::", body):
        return _graph(borrowed[1], graph)
    if re.search(rf"struct {graph}\b", body):
        methods = _definitions().items()
        return "".join(text for each, text in methods if each.startswith(f"{name}::{graph}::"))
    return _graph(base, graph) if base else ""


def _builder(name):
    own = _definitions().get(f"{name}::build_arch_graph")
    return own or (_builder(base) if (base := _declaration(name)[0]) else "")


def with_in_graph(pattern):
    """The architectures whose main graph has this text."""
    return {name for name, each in _classes().items() if re.search(pattern, _graph(each, "graph"))}


def with_mtp_graph(pattern=""):
    """The architectures that build a graph for an MTP context, if that has this text."""
    return {
        name
        for name, each in _classes().items()
        if "graph_mtp" in _builder(each) and re.search(pattern, _graph(each, "graph_mtp"))
    }
