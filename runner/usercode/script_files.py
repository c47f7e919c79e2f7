"""A script's own files: where they are, where a run keeps them, and a notebook's code as Python."""

import ast
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from runner.errors import ConfigError

SUFFIXES = (".py", ".ipynb")
HYDRA_FOLDER = "hydra-config"
"""In a run's code, the YAML of the script's own `@hydra.main`."""

_QUOTES = "\"' "
_MAGIC = re.compile(r"(\s*)([\w, ]+=\s*)?(!+|%\w+)\s*(.*)")
_INSTALLS = re.compile(r"(\S*python\S* -m |\{sys\.executable\} -m |sudo |uv )?(pip|conda|apt)")


@dataclass(frozen=True)
class ScriptFile:
    """A run's code has the script and the modules beside it at its top, wherever they were."""

    file: str
    folder: str

    @classmethod
    def named_in(cls, tree: Any) -> Self | None:
        section = tree.get("script") if isinstance(tree, dict) else None
        is_ours = isinstance(section, dict) and {"_file_", "_folder_"} <= section.keys()
        return cls(tree["script"]["_file_"], tree["script"]["_folder_"]) if is_ours else None

    @property
    def working_folder(self) -> Path:
        """The present one stands in for a folder that has moved, or is on another machine."""
        return Path(self.folder) if os.path.isdir(self.folder) else Path.cwd()

    @property
    def path(self) -> Path:
        return Path(os.path.abspath(self.working_folder / self.file))

    @property
    def beside(self) -> Path:
        """The folder that Python would import from."""
        return self.path.resolve().parent

    @property
    def is_notebook(self) -> bool:
        return self.path.suffix == ".ipynb"

    @property
    def stored_name(self) -> str:
        return self.path.name + ".py" * self.is_notebook

    def read(self) -> bytes:
        """Its Python. A notebook's outputs are left out, since they show the data."""
        try:
            content = self.path.read_bytes()
        except OSError as error:
            raise ConfigError(
                f"The script {self.file} cannot be read: {error.strerror}. Check the path."
            ) from None
        if not self.is_notebook:
            return content
        try:
            cells = enumerate(json.loads(content)["cells"], 1)
            return "\n".join(
                f"# %% cell {number}\n{_convert_cell(''.join(cell['source']))}\n"
                for number, cell in cells
                if cell["cell_type"] == "code"
            ).encode()
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{self.file} is not a notebook. Save it again in Jupyter.") from None


def _convert_cell(text: str) -> str:
    if magic := re.match(r"\s*%%(\w+)(.*)\n?", text):
        name, words, body = magic[1], magic[2].split(), text[magic.end() :]
        if name in ("bash", "sh", "shell"):
            return f"_shell({body!r})"
        if name in ("writefile", "file") and words:
            mode = "a" if "-a" in words else "w"
            return f"with open({words[-1]!r}, {mode!r}) as _file: _file.write({body!r})"
        return _convert_cell(body) if name in ("time", "timeit", "capture", "prun") else ""
    # These are allowed only at the top of a file, and all but one have long been the rule.
    lines = re.sub(r"(?m)^(?=from __future__ import (?!annotations))", "# ", text).split("\n")
    while True:  # Only the parser can tell a magic from a `%` that continues a line.
        try:
            ast.parse("\n".join(lines))
            break
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            while _MAGIC.match(lines[at]) and lines[at].endswith("\\") and lines[at + 1 :]:
                lines[at] = lines[at][:-1] + lines.pop(at + 1)
            if (python := _convert_line(lines[at])) == lines[at]:
                break
            lines[at] = python
    return "\n".join(lines)


def _convert_line(line: str) -> str:
    if not (magic := _MAGIC.fullmatch(line)):
        return re.sub(r"^(\s*)(\?+[\w.]+|[\w.]+\?+)\s*$", r"\1pass", line)
    indent, target, name, rest = magic.groups("")
    if name in ("%mkdir", "%rm", "%cp", "%mv", "%ls", "%cat"):
        name, rest = "!", f"{name[1:]} {rest}"
    variable = re.fullmatch(r"(\w+)[= ]\s*(.*)", rest)
    if name[0] == "!" and not _INSTALLS.match(rest):
        python = f"_shell({rest!r}, globals(){', capture=True' * bool(target)})"
    elif name == "%time":
        python = rest
    elif name == "%cd":
        python = f"__import__('os').chdir({rest.strip(_QUOTES)!r})"
    elif name in ("%env", "%set_env") and variable:
        python = f"__import__('os').environ[{variable[1]!r}] = {variable[2]!r}"
    elif name == "%run":
        python = f"globals().update(__import__('runpy').run_path({rest!r}, None, '__main__'))"
    else:  # It installs packages, or sets up the notebook's display.
        python = f"None  # {name} {rest}"
    return indent + target + python


def _shell(command: str, names: dict[str, Any] | None = None, capture: bool = False) -> list[str]:
    """A notebook's `!command`, in which `{name}` and `$name` are Python's if it has them."""

    def expand(found: re.Match[str]) -> str:
        try:
            return str(eval(found[1] or found[2], names))
        except Exception:
            return found[0]

    command = re.sub(r"\{([^{}]+)\}|\$(\w+)", expand, command) if names else command
    output = subprocess.PIPE if capture else None
    done = subprocess.run(["bash", "-c", command], stdout=output, text=True, check=False)
    return (done.stdout or "").splitlines()


NOTEBOOK_NAMES = {"_shell": _shell, "display": print}
