"""Ollama's chat endpoint."""

import json

from tests.support.providers.exchange import require


def read(seen):
    seen.tools += [tool["function"]["name"] for tool in seen.body.get("tools", ())]
    for message in seen.body["messages"]:
        if message.get("content"):
            seen.turns.append(("result" if message["role"] == "tool" else message["role"], message["content"]))
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            require(isinstance(arguments, dict), "cannot unmarshal into Go struct field ChatRequest.messages")
            seen.turns.append(("call", name, json.dumps(arguments)))


def write(say, seen):
    message = {"role": "assistant", "content": say.text or ""}
    if say.calls:
        message["tool_calls"] = [{"function": {"name": call.name, "arguments": call.arguments}} for call in say.calls]
    return {
        "model": say.model or seen.model,
        "message": message,
        "done": True,
        "done_reason": say.ending or "stop",
        "prompt_eval_count": say.tokens_read(seen),
        "eval_count": say.output_tokens,
    }


def write_error(error):
    return {"error": error.message}


WRONG_KEY = 401, "unauthorized"
