"""Works out what a provider's error means, and which setting is to blame."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Literal

from pbench.models.body import MOST_BYTES, Body
from pbench.models.credentials import Credentials
from pbench.models.providers import Adjustment
from pbench.models.served import retirement
from pbench.models.target import Target, endpoint_setting, public_endpoint

Trouble = Literal[
    "throttled",
    "quota",  # no credit, or none until tomorrow
    "key",
    "sign_in",  # a cloud's library could not get credentials, so nothing was sent
    "forbidden",
    "not_found",
    "unreachable",
    "untrusted",  # the server's certificate
    "proxy",
    "web_page",
    "blocked",
    "context",
    "long_name",
    "unsupported",  # litellm will not send it
    "unknown_provider",
    "rejected",
    "malformed_call",
    "replayed",  # from a gateway's cache
    "timeout",
    "busy",  # 503 or 529, which some servers send in place of 429
    "server",
]

_LONGEST_MESSAGE = 4000
_LONGEST_WAIT = 3600  # seconds; any longer is a quota by another name


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# Gemini speaks of "quota" and "billing" when a minute's allowance is used up too, so those words prove nothing.
_QUOTA = _words(
    r"insufficient[_ ](quota|credit|balance|funds)|credit[_ ]balance|no credit|out of credit|billing[_ ](hard|not)"
    r"|API usage limits|usage_limit|spend(ing)?[_ ](limit|cap)|credits are depleted|budget[_ ](has been )?exceeded"
    r"|(budget|key) limit exceeded|exceeded (its|your) (\w+ )?budget"
    r"|openrouter_(key_limit|guardrail_budget|workspace_budget)"
)
_PASSING_402 = _words(r"in_flight_budget")
_LONG_PERIOD = _words(r"per[ _-]?day|daily|monthly")  # only in a 429: a refusal may quote the prompt
_LIMIT_OF_A_PERIOD = _words(r"(daily|monthly) (\w+ )?(limit|quota)")
_OPENAI_QUOTA = _words(r"exceeded your current quota")
_GOOGLE = _words(r"RESOURCE_EXHAUSTED|per[ _-]?min")
_BAD_KEY = _words(
    r"api[ _-]?key[ _](is )?(not valid|invalid|expired|was reported)|(invalid|incorrect)[ _](x-)?api[ _-]?key"
)
_BLOCKED = _words(
    r"content[_ ](policy|filter|management|moderation)|safety|usage polic|flagged|moderation|request blocked"
    r"|(?<!error_type: )invalid_prompt|error_type: refusal"  # to OpenRouter, an invalid prompt is a malformed one
    r"|ResponsibleAIPolicy|PROHIBITED_CONTENT|(bio|cyber)_policy|data_inspection_failed|content exists risk"
    r"|considered high risk"
)
_SAFETY_IN_A_NAME = _words(r"safety_?settings|_safety|safety_")
_CONTEXT = _words(
    r"context[_ ](length|window|size|limit)|maximum context|(prompt|input) is too long|too many (input )?tokens"
    r"|input token count.{0,40}exceeds|maximum model length|max_model_len|reduce the length of the messages"
    r"|max_new_tokens` must be|maximum (allowed )?(input|prompt) length|exceeded model token limit"
    r"|\bn_(ctx|keep)\b|max_(seq|input|prompt|total|num)_(len|tokens)|input too long|input tokens exceed"
    r"|exceeds the maximum number of tokens|current length is.{0,40}limit is"
)
_LONG_NAME = _words(r"(name|propert(y|ies))\b.{0,300}(too long|length|at most|characters|\b64\b)")
_OUTGROWN = _words(r"context size has been exceeded|exceeds the (available context|context length)")  # in a 500
_WEB_PAGE = _words(r"<html|<!doctype html")
# Of Gemini, Groq, Bedrock, SGLang, Ollama and llama.cpp. Asking again with no mark would hide a move.
_DISCARDED_CALL = _words(
    r"and returned no output|tool_use_failed|failed to call a function|tool call validation failed"
    r"|invalid sequence as part of ToolUse|malformed_tool_call"
    r"|error parsing tool call|failed to parse input at pos|model produced output that does not match"
)
# The errors of a request that was not sent. They go by name, since the clouds' libraries are slow to import.
_UNSENT: dict[Trouble, set[str]] = {
    "unsupported": {"UnsupportedParamsError"},
    "sign_in": {
        *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "TokenRetrievalError"),
        *("UnauthorizedSSOTokenError", "DefaultCredentialsError", "RefreshError", "ClientAuthenticationError"),
    },
    "proxy": {"ClientHttpProxyError", "ClientProxyConnectionError"},
    "untrusted": {"SSLCertVerificationError", "ClientConnectorCertificateError"},
    "unreachable": {"ClientConnectorError", "ConnectionRefusedError", "gaierror"},
}
_A_RATE = _words(r"rate[_ ]limit|per[ _-](min|hour|day)|\bTP[MD]\b")
_NEVER_FITS = _words(r"request too large")  # one request is more than a minute's tokens
_DELAY = _words(
    r"""(?:retry[_ -]?(?:delay|after|in)|try again in)[\\"': ]{1,8}((?:\d[\d.]{0,15} ?(?:ms|[hms])?){1,3})"""
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}
_PREFIX = re.compile(r"^(litellm\.\w+: |\w+Error: )+")


@dataclass
class Diagnosis:
    """Why a request gave no reply that can be used."""

    trouble: Trouble
    message: str  # may hold a secret
    wait: float | None = None  # seconds, if the provider said
    marks: tuple[str, ...] = ()  # for output that was lost with it
    is_final: bool = True  # as far as its trouble ever is
    remedy: Adjustment | None = None  # with which the request may be taken
    body: Body = field(default_factory=Body, repr=False)


def diagnose(error: Exception, body: Body) -> Diagnosis:
    """Works out the trouble from the provider's own status and words, and from litellm's where no error came."""
    if body.is_too_long:
        return Diagnosis("server", f"The response ran past {MOST_BYTES >> 20} MB, and was not read further.")
    if reason := body.prompt_block():
        return Diagnosis("blocked", f"The provider blocked the prompt: {reason}")
    chain = list(_chain(error))
    statuses = [code for one in chain if isinstance(code := getattr(one, "status_code", None), int)]
    status = body.error_status() or (statuses[-1] if statuses else None)  # litellm rewrites it on the way out
    if said := body.error():
        text, evidence = f"Status {status}: {said}", said[:_LONGEST_MESSAGE]
    else:
        text = _PREFIX.sub("", str(error) or type(error).__name__).partition("Traceback (most recent")[0].strip()
        evidence = "\n".join(str(one)[:_LONGEST_MESSAGE] for one in (text, *chain[1:3]))
    wait = _retry_after(body.headers) or _delay_in(evidence)
    if status == 200 and not said:  # a body that makes no sense, and whose words are the model's
        trouble = _unreadable(body, evidence)
        text = text if body.held_output() else f"{text}\nThe body was: {body.text}"
    else:
        kinds = {type(one).__name__ for one in chain}
        unsent = [trouble for trouble, names in _UNSENT.items() if kinds & names]
        trouble = unsent[0] if unsent else _trouble(type(error).__name__, status, evidence)
    if trouble == "throttled" and wait and wait > _LONGEST_WAIT:
        trouble = "quota"
    return Diagnosis(trouble, text, wait)


def _unreadable(body: Body, evidence: str) -> Trouble:
    if not body.fields:
        return "web_page" if body.data.lstrip().startswith(b"<") else "server"
    return "malformed_call" if _DISCARDED_CALL.search(evidence) else "server"


def _trouble(kind: str, status: int | None, evidence: str) -> Trouble:
    if "LLM Provider NOT provided" in evidence:
        return "unknown_provider"
    if _DISCARDED_CALL.search(evidence):
        return "malformed_call"
    if status == 402 and _PASSING_402.search(evidence):
        return "throttled"
    if status == 429 or (status == 413 and _A_RATE.search(evidence)):
        return _too_many(evidence)
    if status in (408, 504, 524) or kind == "Timeout":
        return "timeout"
    if status == 200:  # an error with no status of its own, as in a failed response of the Responses API
        trouble = _refusal(kind, status, evidence)
        return trouble if trouble in ("blocked", "context", "quota") else "server"
    if status is None or not 400 <= status < 500 or status in (409, 424, 425, 499):
        return _failure(kind, status, evidence)
    return _refusal(kind, status, evidence)


def _failure(kind: str, status: int | None, evidence: str) -> Trouble:
    if kind == "ContextWindowExceededError" or _OUTGROWN.search(evidence):
        return "context"
    if status in (503, 529):
        return "busy"
    return "web_page" if _WEB_PAGE.search(evidence) else "server"


def _too_many(evidence: str) -> Trouble:
    no_credit = _QUOTA.search(evidence) or (_OPENAI_QUOTA.search(evidence) and not _GOOGLE.search(evidence))
    if no_credit or _LONG_PERIOD.search(evidence):
        return "quota"
    return "rejected" if _NEVER_FITS.search(evidence) else "throttled"


def _refusal(kind: str, status: int, evidence: str) -> Trouble:
    if status == 402 or _QUOTA.search(evidence) or _LIMIT_OF_A_PERIOD.search(evidence):
        return "quota"
    if status == 401 or _BAD_KEY.search(evidence):
        return "key"
    if status == 407:
        return "proxy"
    if status in (404, 405, 410):
        return "not_found"
    if _CONTEXT.search(evidence):
        return "context"
    if kind == "ContentPolicyViolationError" or _BLOCKED.search(_SAFETY_IN_A_NAME.sub("", evidence)):
        return "blocked"
    if _LONG_NAME.search(evidence):  # litellm takes OpenAI's words for this to be about the context
        return "long_name"
    if kind == "ContextWindowExceededError":
        return "context"
    return "forbidden" if status == 403 else "rejected"


def numbers_in(text: str) -> set[int]:
    """Returns the whole numbers that stand as words, with or without commas."""
    return {
        int(found.replace(",", ""))
        for found in re.findall(r"\b(?:\d{1,3}(?:,\d{3})+|\d{1,9})\b", text[:_LONGEST_MESSAGE])
    }


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(12):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 < (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, TypeError):
        return max((parsedate_to_datetime(headers["retry-after"]) - datetime.now(UTC)).total_seconds(), 0) or None
    return None


def _delay_in(text: str) -> float | None:
    """Returns the seconds in words such as "retryDelay: 31s" or "try again in 1m2.5s"."""
    waits = [
        sum(
            float(number) * _SECONDS[unit.lower()] for number, unit in re.findall(r"(?i)(\d+\.?\d*) ?(ms|[hms]|)", span)
        )
        for span in _DELAY.findall(text)
    ]
    return max(waits, default=0) or None


_CLOUD_CREDENTIALS = {
    "azure": "AZURE_API_KEY, AZURE_AD_TOKEN, or AZURE_CLIENT_ID with its tenant and secret",
    "bedrock": "AWS_ACCESS_KEY_ID with its secret, AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK",
    "sagemaker": "AWS_ACCESS_KEY_ID with its secret, or AWS_PROFILE",
    "vertex_ai": "GOOGLE_APPLICATION_CREDENTIALS and VERTEXAI_PROJECT",
}


def blame(trouble: Trouble, target: Target, credentials: Credentials) -> str:
    """Returns which setting to check, for a trouble that no request can get past."""
    where = public_endpoint(target) or target.provider
    setting = endpoint_setting(target)
    match trouble:
        case "quota":
            return f"The credit or quota of {credentials.source} is used up. Resume when there is more."
        case "unknown_provider":
            return f"litellm knows no provider named {target.provider}. Check --model-provider."
        case "sign_in":
            return f"Cannot sign in to {target.provider}. Check {_usual_credentials(target)}."
        case "key" | "forbidden" if not credentials.keys:
            variable = _usual_credentials(target)
            advice = f"{where} refused access with {credentials.source}. Set {variable}, or check --header."
            return f"{advice} {credentials.passed_over}"
        case "key" | "forbidden":
            advice = f"{where} refused the key in {credentials.source}. Check it, and that it may use {target.name}."
            return f"{advice} {credentials.passed_over}"
        case "not_found":
            also = f", and the address in {setting}" if public_endpoint(target) else ""
            return f"{where} has no model {target.name} (404). Check --model-name{also}. {retirement(target) or ''}"
        case "replayed":
            return f"{where} gave a stored reply, which would pass for a new one. Turn off the gateway's cache."
        case "untrusted":
            return f"The certificate of {where} is not trusted. Name its authority's file in SSL_CERT_FILE."
        case "proxy":
            return f"The proxy does not let requests through to {where}. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
        case "web_page":
            return f"{where} answers with a web page, not with a model's reply. Check {setting}, and that it is up."
        case _:
            return f"Cannot reach {where}. Check {setting}, that the server is up, and any proxy settings."


def _usual_credentials(target: Target) -> str:
    return _CLOUD_CREDENTIALS.get(target.provider) or target.traits.key_variables[0]


def refused_parameter(message: str, target: Target) -> str | None:
    """Returns advice if `message` names a parameter that every request has."""
    flags = {name: f"--model-arg {name}" for name in (*target.model_args, *target.model_args.get("extra_body", ()))}
    if target.reasoning_effort:
        flags |= dict.fromkeys(("reasoning_effort", "thinking", "effort"), "--reasoning-effort")
    if target.tier != "standard":
        flags |= dict.fromkeys(("service_tier", target.tier), "--tier")
    flags["temperature"] = "--temperature"
    flags |= dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "--max-tokens")
    for name, flag in flags.items():
        if re.search(rf"(?i)\b{'[_.]?'.join(map(re.escape, name.split('_')))}\b", message):
            return f"{target.name} refuses the parameter {name}. Change or leave out {flag}."
    if re.search(r"(?i)tool[_ -]choice|(not support|unsupported).{0,40}(tool|function)|tools param requires", message):
        return f"{target.name} refuses tools or tool_choice, which the benchmark needs. Serve it with tool calling on."
    return None
