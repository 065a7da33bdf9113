"""How vLLM counts the tokens of a prompt.

It cannot count a request to /v1/responses: the only route that renders one is off by default, and its flag
also opens routes that generate from token ids.
"""

from dataclasses import replace

from roundhouse.engines.token_counters import ChatCounter, TextCounter, TokenCounter
from roundhouse.engines.traits import CHAT, COMPLETIONS, COUNT_TOKENS, EMBEDDINGS, MESSAGES

_TEXT = TextCounter(
    path="/tokenize",
    text_field="prompt",
    result_field="count",
    client_switches=("add_special_tokens",),
    truncation_field="truncate_prompt_tokens",
)
_CHAT = ChatCounter(
    path="/tokenize",
    result_field="count",
    # A chat ignores `prompt`, but /tokenize might count it in place of the messages.
    fixed_fields={"prompt": None},
    truncation_field="truncate_prompt_tokens",
)
# The template of a chat that is embedded does not open an answer.
_EMBEDDED_CHAT = replace(_CHAT, fixed_fields={**_CHAT.fixed_fields, "add_generation_prompt": False})

TOKEN_COUNTERS: dict[str, dict[str, TokenCounter]] = {
    COMPLETIONS: {"prompt": _TEXT},
    EMBEDDINGS: {"input": _TEXT, "messages": _EMBEDDED_CHAT},
    CHAT: {"messages": _CHAT},
    MESSAGES: {"messages": ChatCounter(path=COUNT_TOKENS, result_field="input_tokens")},
}
