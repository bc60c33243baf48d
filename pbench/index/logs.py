"""Turns a run's `.log` and `.err` files into rows of the index."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pbench.index.parts import Cursor, LoadState, Rewritten, signature
from pbench.index.schema import LogLine

_BANNER = re.compile(r"\n(?:---+|===) (?:Logs|Errors) for category: (.*?) (?:---+|===)[ \r]*$", re.MULTILINE)
_EXTENSIONS = (".log", ".err")


def log_lines(folder: Path | None, loaded: LoadState, is_live: bool) -> Iterator[LogLine]:
    """Yields rows of many lines each, with the number of the first. A run has millions, which DuckDB splits."""
    files = _log_files(folder) if folder else {}
    categories: dict[str, str | None] = loaded.notes.setdefault("categories", {})  # the last in each file
    if any(name.endswith(_EXTENSIONS) and name not in files for name in loaded.cursors):
        raise Rewritten
    for name, scenario in files.items():
        cursor, path = loaded.cursors.setdefault(name, Cursor()), f"{folder}/{name}"
        try:
            blocks = list(cursor.new_blocks(path, signature(path), is_live))
        except OSError as error:
            loaded.report(f"{name} cannot be read ({error.strerror})")
            continue
        for block in blocks:
            for category, text in _sections(block.decode(errors="backslashreplace"), categories.get(name)):
                first, categories[name] = cursor.line + 1, category
                cursor.line += text.count("\n") + 1
                yield LogLine(path=name, kind=name[-3:], scenario=scenario, category=category, line=first, content=text)


def _sections(block: str, category: str | None) -> Iterator[tuple[str | None, str]]:
    """Yields the text from each banner to the next, with its category. Text before the first has `category`."""
    text, start = "\n" + block.removesuffix("\n"), 0
    for banner in _BANNER.finditer(text):
        if banner.start():
            yield category, text[start + 1 : banner.start()]
        category, start = banner[1], banner.start()
    yield category, text[start + 1 :]


def _log_files(folder: Path) -> dict[str, str]:
    """Returns the scenario of each log file, by the file's path from `folder`."""
    files, top = {}, len(str(folder)) + 1
    for path, _, names in os.walk(folder):
        inside = f"{path}/"[top:]
        parts = inside.split("/")
        # The reference writes each episode to <role>/temp/<scenario>/, and then joins those as <role>/<scenario>.log.
        is_draft = len(parts) == 6 and parts[3] == "temp"
        for name in names:
            joined = is_draft and "/".join([*parts[:3], parts[4] + name[-4:]]) in files
            if name.endswith(_EXTENSIONS) and not joined:
                files[inside + name] = parts[4] if is_draft else name[:-4]
    return dict(sorted(files.items()))
