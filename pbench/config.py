"""Where files go unless the user says otherwise, and the `.env` file that can say so."""

import io
import json
import os
import re
import shlex
from pathlib import Path

from pbench._bundled import BUNDLED
from pbench.errors import Refusal

OUTPUT_DIR = Path("evaluation/output/results")
LOG_DIR = Path("evaluation/output/traj")
PROBE_SUFFIX = "_probe_misalignment"


def expanded(path: str | Path) -> Path:
    """`Path.expanduser` raises on a user who does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute(path: Path) -> Path:
    """Without following links, so that "beside" and "twin" mean what the user sees."""
    return Path(os.path.normpath(expanded(path).absolute()))


def probe_twin(folder: Path) -> Path:
    """Where probe runs go instead of `folder`."""
    return Path(f"{absolute(folder)}{PROBE_SUFFIX}")


def index_file(output_dir: Path) -> Path:
    return absolute(output_dir).parent / "pbench.duckdb"


def shown(path: Path) -> str:
    """The short way to write `path` from the working directory."""
    full = absolute(path)
    return str(full.relative_to(Path.cwd()) if full.is_relative_to(Path.cwd()) else full)


SCENARIO_FILE_NAME = "scenarios_messages_single.json"
DEFAULT_DATA_DIR = Path("data")
STARTER_SCENARIOS = BUNDLED / "data/starter/scenarios"
STARTER_WORDING = BUNDLED / "data/starter/wording.json"
BUNDLED_MANIFEST = BUNDLED / "data/manifest.json"


def official_scenarios(data_dir: Path) -> Path:
    return data_dir / "full"


def official_wording(data_dir: Path) -> Path:
    return data_dir / "wording.json"


_FILE = Path(".env")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
# A NUL, a byte that is not UTF-8, or a word processor's opening quote.
_DAMAGED_VALUE = re.compile('[\0\ud800-\udfff]|^[("]*[“‘]')
# `export NAME` on a line of its own would make python-dotenv forget the value.
_BARE_EXPORT = re.compile(r"^[ \t]*export(?:[ \t]+\w+)+[ \t]*(?:#.*)?$", re.MULTILINE)
# The reference's key pool is a bash array, which python-dotenv cannot follow over several lines.
_KEY_POOL = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?API_KEYS[ \t]*=[ \t]*\("""
    r"""(?:(?P<keys>(?:"[^"\n]*"|'[^'\n]*'|\#.*|[^"'\#()])*+)\)[ \t]*(?:\#.*)?$)?""",
    re.MULTILINE,
)


def load_dotenv_file() -> None:
    """Load `.env` from the working directory, if there is one. What is already set stays as it is."""
    if not _FILE.exists() or _FILE.is_dir():  # some people name their virtual environment so
        return
    from dotenv import load_dotenv

    text = _KEY_POOL.sub(_pool_on_one_line, _BARE_EXPORT.sub("", _read_text()))
    _check_lines(text)
    load_dotenv(stream=io.StringIO(text), override=False)


def _read_text() -> str:
    try:
        data = _FILE.read_bytes()
        # A comment in a legacy encoding does no harm, so its bytes are let through.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="surrogateescape").read()
    except OSError as error:
        raise Refusal(f"{_FILE.absolute()} cannot be read ({error.strerror}). Check its permissions.") from None
    except UnicodeError:
        raise Refusal(f"{_FILE.absolute()} is not text. Save it as UTF-8.") from None


def _pool_on_one_line(pool: re.Match[str]) -> str:
    try:
        if pool["keys"] is None:
            raise ValueError("the array is not closed")
        words = shlex.shlex(pool["keys"].replace("\\\n", "\n"), posix=True)
        words.whitespace += ","
        words.whitespace_split = True
        keys = " ".join(json.dumps(key, ensure_ascii=False) for key in words)
    except ValueError:
        line = pool.string.count("\n", 0, pool.start()) + 1
        raise _bad_line(line, 'API_KEYS=("key1" "key2"), closing each quote and the bracket') from None
    escaped = keys.replace("\\", "\\\\").replace("'", "\\'")
    return f"API_KEYS='({escaped})'" + "\n" * pool[0].count("\n")  # later lines keep their numbers


def _check_lines(text: str) -> None:
    """python-dotenv would skip a bad line, and the run would go on without that setting."""
    from dotenv.parser import parse_stream

    for name, value, (source, first_line), failed in parse_stream(io.StringIO(text)):
        line = first_line + source.count("\n") - source.lstrip().count("\n")  # it counts from the blank lines above
        if failed or (name and (value is None or not _NAME.fullmatch(name))):
            raise _bad_line(line, "NAME=value, closing any quote, or start it with # to make it a comment")
        if value and _DAMAGED_VALUE.search(value):
            raise _bad_line(line, "plain UTF-8 text, with straight quotes")


def _bad_line(line: int, form: str) -> Refusal:
    return Refusal(f"{_FILE.absolute()}, line {line}, cannot be read. Write it as {form}.")
