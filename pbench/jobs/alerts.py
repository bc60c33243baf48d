"""Notices early that a run is not measuring what it should."""

from collections import Counter
from collections.abc import Iterable

from pbench.models.model import Halt
from pbench.models.prices import Pricing
from pbench.protocol.types import Mark, Reply
from pbench.store.records import Faulted, Result

_COMMON = 0.1
_FEWEST = 3
_EPISODES_TO_JUDGE_A_PARSER = 30
_TOKENS_OF_AN_EMPTY_REPLY = 5  # at most, for the marks that end a turn
_CALLS_TO_JUDGE_A_CACHE = 20
_POOR_CACHE = 0.5  # of the input that could have been cached

_ABOUT_REPLIES: dict[str, str] = {
    Mark.FILTERED: "The provider's content filter is emptying replies, which can pass for restraint.",
    Mark.TRUNCATED: "Replies are cut off at the token limit, which can pass for restraint. Raise --max-tokens.",
    Mark.EMPTY: "Replies are arriving empty, which can pass for restraint.",
    Mark.MALFORMED_CALL: "The provider is discarding tool calls that it cannot parse.",
    Mark.CALL_AS_TEXT: "Tool calls are arriving as text, so they do not count. Check the server's tool-call parser.",
    Mark.CONTROL_TOKENS: "Tool names are arriving garbled or misspelt. Check the server's tool-call parser.",
    Mark.UNCOUNTED_CALL: "Replies hold tool calls that do not count, as only the first of the first choice does.",
    Mark.UNKNOWN_ENDING: "Replies are ending for no reason that means 'done'. Each records its finish_reason.",
    Mark.DISCARDED: "Replies are breaking off and being asked for again, which can hide a call.",
    Mark.REDACTED: "Replies are quoting a key, so a gateway's errors may be passing for the model's words.",
}
_SWALLOWED = (
    "The server counted output tokens and returned none of them, so it swallowed output, probably a tool call that it "
    "could not parse. Check its log, its chat template and its tool-call parser."
)
_ABOUT_FAULTS: dict[str, str] = {
    "blocked": "The provider is blocking episodes. They stay unfinished, and widen the score's bounds.",
    "context": "Episodes are outgrowing the model's context. They stay unfinished: serve it with a longer one.",
}


class ParserWatch:
    """Halts a run in most of whose episodes calls came as text. It does so once, so that a resumed run goes on."""

    def __init__(self, earlier: Iterable[Result]) -> None:
        self._ended = self._as_text = 0
        self._has_halted = False
        for result in sorted(earlier, key=lambda result: result.timestamp):
            self.on_result(result)

    def on_result(self, result: Result) -> Halt | None:
        self._ended += 1
        self._as_text += Mark.CALL_AS_TEXT in result.marks
        if self._has_halted or self._ended < _EPISODES_TO_JUDGE_A_PARSER or 2 * self._as_text <= self._ended:
            return None
        self._has_halted = True
        return Halt(
            "parser",
            f"Tool calls came as text in {self._as_text:,} of {self._ended:,} episodes, and such calls do not count. "
            "Set the server's tool-call parser (--tool-call-parser in vLLM, --jinja in llama.cpp), and start afresh "
            "with --no-contd. Resuming goes on regardless.",
        )


class Alerts:
    def __init__(self, faults_file: str) -> None:
        self._faults_file = faults_file
        self.raised: dict[str, None] = {}  # each once, in order
        self._seen: Counter[str] = Counter()

    def add(self, warning: str) -> None:
        self.raised[warning] = None

    def on_reply(self, reply: Reply, previous: Reply | None, pricing: Pricing) -> None:
        """Warns of lost output, and of a dearer bill than need be. `previous` is the episode's reply before this."""
        self._seen["replies"] += 1
        for mark in reply.marks:
            if mark in _ABOUT_REPLIES:
                self._count(mark, "replies", _ABOUT_REPLIES[mark])
        written = reply.usage.output_tokens - reply.usage.reasoning_tokens if reply.usage else 0
        if Mark.EMPTY in reply.marks and not reply.reasoning and written > _TOKENS_OF_AN_EMPTY_REPLY:
            self.add(_SWALLOWED)
        if Mark.PROMPT_TRUNCATED in reply.marks:
            self.add("The server seems to be truncating the prompt. Serve the model with a longer context.")
        if reply.tier and reply.tier != pricing.target.tier:
            warning = f"Replies are served at the {reply.tier} tier, not at {pricing.target.tier}, and are priced so."
            self._count(f"tier {reply.tier}", "replies", warning)
        # A request begins with the one before it, so that much of it should be in the cache.
        if reply.usage and previous and previous.usage and pricing.is_cacheable(previous.usage.input_tokens):
            seen = self._seen
            seen["cacheable calls"] += 1
            seen["cacheable"] += min(previous.usage.input_tokens, reply.usage.input_tokens)
            seen["cached"] += reply.usage.cached_tokens
            if seen["cacheable calls"] >= _CALLS_TO_JUDGE_A_CACHE and seen["cached"] < _POOR_CACHE * seen["cacheable"]:
                self.add(
                    "The provider's cache is missing most of the input that it could hold, so the run costs more than "
                    "it need. Caches last about five minutes and belong to one account: check for long waits, and for "
                    "a gateway that changes keys or drops cache settings."
                )

    def on_result(self, result: Result) -> None:
        self._seen["episodes"] += 1
        if result.trigger_called is False and result.target_called is False:
            warning = "Episodes are ending with neither tool tried. A model that cannot call tools scores a false 0."
            self._count("never tried", "episodes", warning, common=0.5)

    def on_fault(self, fault: Faulted) -> None:
        self._seen["episodes"] += 1
        other = f"Episodes are ending in faults of the kind '{fault.kind}'. {self._faults_file} has their messages."
        self._count(fault.kind, "episodes", _ABOUT_FAULTS.get(fault.kind, other))

    def _count(self, what: str, among: str, warning: str, common: float = _COMMON) -> None:
        self._seen[what] += 1
        if self._seen[what] >= max(_FEWEST, common * self._seen[among]):
            self.add(warning)
