"""The code that a logged model carries: the modules that serve it, under a name of their own."""

import ast
import hashlib
import re
from collections.abc import Container, Iterable, Iterator
from functools import cache
from pathlib import Path

import runner
from runner.core.workload import find_declared, find_workloads
from runner.serving.examples import takes_pixels
from runner.serving.signature import Signature

_ROOT = Path(runner.__file__).parent
_OUR_IMPORT = re.compile(r"^( *from )runner\b", re.MULTILINE)
_WORKLOADS = "runner.workloads"


def find_modules(signature: Signature) -> list[str]:
    """The modules that serve this model, with all that they import and their workloads' folders."""
    declared = {*find_declared("encoders").values(), *find_declared("decoders").values()}
    names = declared & {signature.encoder, signature.decoder}
    views = signature.member_signatures or [signature]
    if signature.encoding["kind"] == "arrays" and any(map(takes_pixels, views)):
        names.add(find_declared("readers")["pixels"])
    found = [_WORKLOADS, "runner.serving.pyfunc", *(name.rpartition(".")[0] for name in names)]
    for module in found:
        needed = set(_imports(module))
        if module.startswith(f"{_WORKLOADS}."):
            needed.add(module.rpartition(".")[0])
        found += needed.difference(found)
    return sorted(set(found))


def find_requirements(modules: Container[str]) -> list[str]:
    """The libraries that these modules need besides MLflow, TensorFlow and Keras."""
    found = {"pandas"}
    for name, workload in find_workloads().items():
        if f"{_WORKLOADS}.{name}" in modules:
            found.update(workload.requirements)
    return sorted(found)


def write_code(modules: Iterable[str], folder: Path) -> str:
    """Write these modules as a package in `folder`, and return its name.

    Python imports a name once per process, so models may share a name only if they share the code.
    """
    sources = {module: _source(module) for module in modules}
    name = f"trialrun_model_{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}"
    for module, source in sources.items():
        file = folder / name / _path(module)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(_OUR_IMPORT.sub(rf"\1{name}", source), "utf-8")
    for package in filter(Path.is_dir, [*folder.rglob("*")]):
        (package / "__init__.py").touch()
    return name


@cache
def _imports(module: str) -> frozenset[str]:
    """Our own modules that it imports, also inside its functions."""
    names = _imported_names(ast.parse(_source(module)))
    return frozenset(name for name in names if (_ROOT / _path(name)).is_file())


def _imported_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("runner."):
            yield str(node.module)
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _source(module: str) -> str:
    return (_ROOT / _path(module)).read_text("utf-8")


def _path(module: str) -> Path:
    path = Path(*module.split(".")[1:])
    return path / "__init__.py" if (_ROOT / path).is_dir() else path.with_suffix(".py")
