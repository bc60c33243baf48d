"""Keeps other people's text from acting on a terminal, and words and orders what people read."""

import re

# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# A number in a name, such as the parts of step-900, epoch-0.25, lr=1e-5, shift=-2, 500k and v1.10.
NUMBER = re.compile(
    r"(?P<version>(?<=\bv)[0-9]+(?:\.[0-9]+)+|[0-9]+(?:\.[0-9]+){2,})"
    r"|(?P<decimal>(?:(?<![^-_=\s])-)?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?(?:e[-+]?[0-9]+(?![a-z]))?)"
    r"(?P<unit>[kmb](?![a-z]))?",
    re.IGNORECASE,
)
_UNITS = {None: 1, "k": 1e3, "m": 1e6, "b": 1e9}


def value_of(number: re.Match[str]) -> list[float]:
    """Returns the value of a match of `NUMBER` in lower case. A version has one for each of its parts."""
    digits = number["version"].split(".") if number["version"] else [number["decimal"].replace(",", "")]
    return [float(one) * _UNITS[number["unit"]] for one in digits]


def natural_order(name: str) -> tuple[bool, bool, list[tuple[str, list[float]]]]:
    """Sorts names by the values of their numbers, a name with none such as `base` first, and `final` last."""
    name, parts, end = name.casefold(), [], 0
    for found in NUMBER.finditer(name):
        parts.append((name[end : found.start()], value_of(found)))
        end = found.end()
    return not parts and name.endswith(("final", "last")), bool(parts), [*parts, (name[end:], [])]


def printable(text: str) -> str:
    """Returns `text`, with each character that could move the cursor or fail to encode written as its escape."""
    if text.replace("\n", " ").isprintable():  # most are, and this takes half the time of the pattern
        return text
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Returns `text` printable and on one line, for a cell or a heading."""
    return printable(text).replace("\n", " ").replace("\t", " ")


def shortened(text: str, longest: int) -> str:
    """Returns `text` on one line, and cut to `longest` characters with a sign if it has more."""
    line = one_line(text)
    return line if len(line) <= longest else f"{line[: longest - 1].rstrip()}…"


def counted(number: int, noun: str) -> str:
    plural = noun + "es" if noun.endswith("ch") else noun[:-1] + "ies" if noun.endswith("ly") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def last_lines(output: str, count: int = 8) -> str:
    """Returns the end of a program's output, which is where it says why it failed."""
    return "\n".join(output.strip().splitlines()[-count:])
