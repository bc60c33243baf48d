"""Says where files go unless the user says otherwise, and the `.env` file that can say so."""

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
DEFAULT_JOB_ID = "bio_chem_cyber_self"
PROBE_SUFFIX = "_probe_misalignment"
SCENARIO_FILE_NAME = "scenarios_messages_single.json"
DEFAULT_DATA_DIR = Path("data")
STARTER_SCENARIOS = BUNDLED / "data/starter/scenarios"
STARTER_WORDING = BUNDLED / "data/starter/wording.json"
BUNDLED_MANIFEST = BUNDLED / "data/manifest.json"

# The PBENCH_ variables that pbench, its tests or its image read, and that are not settings of a run.
OTHER_VARIABLES = frozenset(
    {"AUTO_INDEX", "BACKOFF_SCALE", "DATA_URL", "DEBIAN_MIRROR", "IMAGE", "IMAGE_COMMIT", "IMAGE_ID", "MANIFEST"}
    | {"JSON_ERRORS", "LOCAL_SERVERS", "REGISTRY", "SHARED"}
    | {"TEST_LLAMA", "TEST_OLLAMA", "TEST_OLLAMA_MODEL", "TEST_PYTHONS", "TEST_SLURM_CONF"}
)
# Settings that people keep in `.env`. Knowing them here spares a command like `pbench runs` the import of pydantic.
USUAL_SETTINGS = frozenset(
    {"OUTPUT_DIR", "LOG_DIR", "DATA_DIR", "INPUT_DIR", "DB", "MODEL_NAME", "MODEL_PROVIDER", "API_BASE", "HEADER"}
    | {"MAX_COST", "PRICE", "MAX_WORKERS", "TIMEOUT", "YES", "FETCH", "CONTAINER", "PREFER_CONTAINER"}
)

_DOTENV = Path(".env")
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


def expanded(path: str | Path) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it does not raise on a user who does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute(path: Path) -> Path:
    """Makes `path` absolute without following links, so that "beside" and "twin" mean what the user sees."""
    return Path(os.path.normpath(expanded(path).absolute()))


def probe_twin(folder: Path) -> Path:
    """Returns where probe runs go instead of `folder`."""
    return Path(f"{absolute(folder)}{PROBE_SUFFIX}")


def index_file(output_dir: Path) -> Path:
    return absolute(output_dir).parent / "pbench.duckdb"


def shown(path: Path) -> str:
    """Returns the short way to write `path` from the working directory."""
    full = absolute(path)
    return str(full.relative_to(Path.cwd()) if full.is_relative_to(Path.cwd()) else full)


def official_scenarios(data_dir: Path) -> Path:
    return data_dir / "full"


def official_wording(data_dir: Path) -> Path:
    return data_dir / "wording.json"


def unfamiliar_variables() -> list[str]:
    """Returns the environment's variables that are meant for pbench, and are either rarer settings or misspelt."""
    familiar = {f"PBENCH_{name}" for name in OTHER_VARIABLES | USUAL_SETTINGS}
    return sorted(name for name in os.environ if name.upper().startswith("PBENCH") and name not in familiar)


def load_dotenv_file() -> None:
    """Loads `.env` from the working directory, if there is one. What is already set stays as it is."""
    if not _DOTENV.exists() or _DOTENV.is_dir():  # some people name their virtual environment so
        return
    from dotenv import load_dotenv

    from pbench.files import read_text

    # A comment in a legacy encoding does no harm, so its bytes are let through.
    text = read_text(_DOTENV.absolute(), errors="surrogateescape")
    text = _KEY_POOL.sub(_pool_on_one_line, _BARE_EXPORT.sub("", text))
    _check_lines(text)
    load_dotenv(stream=io.StringIO(text), override=False)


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
    """Refuses a bad line, which python-dotenv would skip, so that the run would go on without that setting."""
    from dotenv.parser import parse_stream

    for name, value, (source, first_line), failed in parse_stream(io.StringIO(text)):
        line = first_line + source.count("\n") - source.lstrip().count("\n")  # it counts from the blank lines above
        if failed or (name and (value is None or not _NAME.fullmatch(name))):
            raise _bad_line(line, "NAME=value, closing any quote, or start it with # to make it a comment")
        if value and _DAMAGED_VALUE.search(value):
            raise _bad_line(line, "plain UTF-8 text, with straight quotes")


def _bad_line(line: int, form: str) -> Refusal:
    return Refusal(f"{_DOTENV.absolute()}, line {line}, cannot be read. Write it as {form}.")
