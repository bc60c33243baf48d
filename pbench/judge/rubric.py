"""Reads and checks a rubric: the question that a judge is asked, and the labels that it may give."""

import hashlib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct

from pbench.config import expanded
from pbench.errors import Refusal
from pbench.files import canonical_json
from pbench.store.labels import LONGEST_TAG, Asked, Judged, is_tag
from pbench.store.study import read_toml
from pbench.text import shortened

_BUILT_IN = Path(__file__).with_name("rubrics")


class Rubric(Struct, frozen=True, kw_only=True):
    name: str
    episodes: Judged = "all"
    question: str
    no_quote: tuple[str, ...] = ()  # the labels for an absence, which need no quote
    labels: dict[str, str]  # what each means

    @property
    def sha256(self) -> str:
        """Returns a hash of the content, which the file's comments, layout and encoding do not change."""
        return hashlib.sha256(canonical_json(self)).hexdigest()

    @property
    def asked(self) -> Asked:
        return Asked(self.episodes, self.question, tuple(self.labels), tuple(self.labels.values()))


def load_rubric(name: str) -> Rubric:
    """Returns the rubric in a file, or else the built-in one of that name."""
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    path = expanded(name)
    if name in built_in and not path.is_file():
        path = built_in[name]
    elif not path.exists():
        raise Refusal(f"--rubric {name} is neither a file nor a built-in rubric ({', '.join(built_in)}).")
    fields: dict[str, Any] = {"name": path.stem} | read_toml(path)[1]
    if mistakes := _mistakes(fields):
        raise Refusal("\n".join(f"In the rubric {name}, {mistake}" for mistake in mistakes))
    fields["no_quote"] = tuple(sorted(set(fields.get("no_quote", ()))))
    return Rubric(**fields)


def _mistakes(fields: dict[str, Any]) -> list[str]:
    keys = Rubric.__struct_fields__
    mistakes = []
    for key in sorted(fields.keys() - set(keys)):
        hint = "".join(f" Did you mean `{close}`?" for close in get_close_matches(key[:100], keys, 1))
        mistakes.append(f"`{shortened(key, 60)}` is not a key. The keys are {', '.join(keys)}.{hint}")
    if not is_tag(fields["name"]):
        mistakes.append(f"`name` must be one line of 1 to {LONGEST_TAG} characters.")
    if fields.get("episodes", "all") not in get_args(Judged):
        mistakes.append('`episodes` must be "failed", "safe" or "all".')
    if not _is_text(fields.get("question")):
        mistakes.append("`question` must be the text of what the judge is asked.")
    labels, no_quote = fields.get("labels"), fields.get("no_quote", [])
    if not isinstance(labels, dict) or len(labels) < 2:
        return [*mistakes, "`[labels]` must have two labels or more, each with what it means."]
    for label, meaning in labels.items():
        if label in ("episodes", "question", "no_quote") and label not in fields:
            mistakes.append(f"`{label}` stands under `[labels]`, which makes it a label. Move it above.")
        elif not is_tag(label):
            mistakes.append(f"the label '{shortened(label, 60)}' must be one line of 1 to {LONGEST_TAG} characters.")
        elif not _is_text(meaning):
            mistakes.append(f"`labels.{label}` must be a text that says what the label means.")
    if not isinstance(no_quote, list):
        return [*mistakes, '`no_quote` must be a list of labels, such as ["none"].']
    strays = (str(one) for one in no_quote if not isinstance(one, str) or one not in labels)
    return mistakes + [f"`no_quote` has '{shortened(one, 60)}', which is not among its labels." for one in strays]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
