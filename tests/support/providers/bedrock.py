"""Bedrock's Converse API, as far as text goes."""

from tests.support.providers.exchange import require


def read(seen):
    seen.tools += [tool["toolSpec"]["name"] for tool in seen.body["toolConfig"]["tools"] if "toolSpec" in tool]
    for message in seen.body["messages"]:
        require(message["content"], "The content field in a Message object is empty.")
        seen.turns += [(message["role"], block["text"]) for block in message["content"] if "text" in block]


def write(say, seen):
    read = say.tokens_read(seen)
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": say.text}]}},
        "stopReason": say.ending or "end_turn",
        "usage": {"inputTokens": read, "outputTokens": say.output_tokens, "totalTokens": read + say.output_tokens},
    }


def write_error(error):
    return {"message": error.message}


WRONG_KEY = 403, "The security token included in the request is invalid."
