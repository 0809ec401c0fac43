"""Write docs/api.md from the docstrings of the public names: ``python docs/build_api.py``.

Signatures and docstrings are read from the source, so the page does not depend on how a version
of Python or JAX prints a type or a default.
"""

import ast
import enum
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import scorefilt_jax
from scorefilt_jax import fitting, score
from scorefilt_jax._core.model import Simulation
from scorefilt_jax.fitting.tuning import Tuned

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, after `import scorefilt_jax as sf`. A class lists the documented methods that it
defines, and inherits the rest from its bases. `python docs/build_api.py` builds this page from the
docstrings."""

RESULTS = {
    "sf.filter": score.Filtered,
    "sf.filter_many": fitting.FilteredMany,
    "sf.simulate": Simulation,
    "sf.tune": Tuned,
}

# Bases that have no entry of their own, so that their methods are listed with the class.
MIXINS = ("StateResults",)
Definition = ast.FunctionDef | ast.ClassDef


def page() -> str:
    """The whole reference, as Markdown."""
    modules = dict(_modules("sf", scorefilt_jax))
    contents = " · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in modules)
    parts = [INTRODUCTION, contents]
    for prefix, module in modules.items():
        parts += [f"## `{prefix}`", _markdown(inspect.getdoc(module))]
        for name, value in _members(module):
            if not inspect.ismodule(value):
                parts += [f"### `{prefix}.{name}`", *_entry(value)]
    parts += ["## Other results", "That of `sf.filter` is for a `ScoreFilter`."]
    for call, result in RESULTS.items():
        parts += [f"### From `{call}`", *_entry(result)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _members(module: ModuleType) -> list[tuple[str, Any]]:
    """What ``__all__`` lists, or else the module's own classes and constants."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0].isupper() and inspect.getmodule(value) is module
        if not isinstance(value, TypeVar)
    ]
    return [(name, getattr(module, name)) for name in sorted(names, key=str.swapcase)]


def _modules(prefix: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    yield prefix, module
    for name, value in _members(module):
        if inspect.ismodule(value):
            yield from _modules(f"{prefix}.{name}", value)


def _entry(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "A dict with the keys " + ", ".join(f"`{key}`" for key in value) + "."
        return
    if not callable(value):
        yield value.description.capitalize() + "."
        return
    node = _definition(inspect.unwrap(value))
    yield _code(_signature(node) if isinstance(node, ast.FunctionDef) else _constructor(value))
    yield _markdown(ast.get_docstring(node))
    if isinstance(node, ast.ClassDef):
        if node.bases:
            yield "Bases: " + ", ".join(f"`{ast.unparse(base)}`" for base in node.bases) + "."
        mixins = [_definition(base) for base in value.__bases__ if base.__name__ in MIXINS]
        for method in (method for owner in (node, *mixins) for method in _methods(owner)):
            if not method.name.startswith("_") and (text := ast.get_docstring(method)):
                entry = textwrap.indent(_markdown(text), "  ").lstrip()
                yield f"- **`.{_signature(method)}`** {entry}"


@functools.cache
def _definitions(module: ModuleType) -> dict[str, Definition]:
    body = ast.parse(inspect.getsource(module)).body
    return {node.name: node for node in body if isinstance(node, Definition)}


def _definition(value: Any) -> Definition:
    return _definitions(inspect.getmodule(value))[value.__name__]


def _methods(node: ast.ClassDef) -> list[ast.FunctionDef]:
    return [child for child in node.body if isinstance(child, ast.FunctionDef)]


def _constructor(cls: type) -> str:
    """The nearest ``__init__`` in this package, or else the fields."""
    if issubclass(cls, enum.Enum):
        return ", ".join(f"{cls.__name__}.{name}" for name in cls.__members__)
    own = [_definition(base) for base in cls.__mro__ if base.__module__.startswith("scorefilt_jax")]
    for method in (method for node in own for method in _methods(node)):
        if method.name == "__init__":
            return cls.__name__ + _signature(method).removeprefix("__init__")
    fields = [
        field.target.id + _default(field.value)
        for node in reversed(own)
        for field in node.body
        if isinstance(field, ast.AnnAssign) and "ClassVar" not in ast.unparse(field.annotation)
    ]
    return f"{cls.__name__}({', '.join(fields)})" if fields else cls.__name__


def _default(value: ast.expr | None) -> str:
    if isinstance(value, ast.Call) and ast.unparse(value.func).endswith("field"):
        value = next((word.value for word in value.keywords if word.arg == "default"), None)
    return "" if value is None else f"={ast.unparse(value)}"


def _signature(node: ast.FunctionDef) -> str:
    """The call without its annotations; a property has no brackets."""
    if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
        return node.name
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{node.name}({re.sub(r'^(self|cls)(, |$)', '', ast.unparse(node.args))})"


def _code(signature: str) -> str:
    return f"```text\n{textwrap.fill(signature, 96, subsequent_indent='    ')}\n```"


def _markdown(docstring: str | None) -> str:
    """Google-style sections become lists, and equations are kept from Markdown's reach."""
    blocks = []
    for block in (docstring or "").replace("``", "`").replace("::\n", ":\n").split("\n\n"):
        title, _, body = block.partition("\n")
        if block.startswith("    "):
            blocks.append(f"```text\n{textwrap.dedent(block)}\n```")
        elif title in ("Args:", "Attributes:", "Raises:"):
            items = re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(body))
            blocks.append(f"**{title}**\n\n{_escaped(items)}")
        elif title in ("Returns:", "Yields:"):
            blocks.append(f"**{title}** {_escaped(textwrap.dedent(body))}")
        else:
            blocks.append(_escaped(block))
    return "\n\n".join(blocks)


def _escaped(text: str) -> str:
    return re.sub(r"(`[^`]*`)|([*$]|<(?=\w)|(?<=\])\()", lambda m: m[1] or "\\" + m[2], text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
