"""How llama.cpp counts the tokens of a prompt."""

from roundhouse.engines.token_counters import ChatCounter, TemplateCounter, TextCounter, TokenCounter
from roundhouse.engines.traits import CHAT, COMPLETIONS, COUNT_TOKENS, EMBEDDINGS, MESSAGES, RESPONSES

_TEXT = TextCounter(
    path="/tokenize", text_field="content", result_field="tokens", fixed_fields={"add_special": True}
)

TOKEN_COUNTERS: dict[str, dict[str, TokenCounter]] = {
    COMPLETIONS: {"prompt": _TEXT},
    EMBEDDINGS: {"input": _TEXT, "content": _TEXT},
    # Only recent builds count a chat in one request. These two routes work on all, but leave out images.
    CHAT: {"messages": TemplateCounter(path="/apply-template", result_field="prompt", text_counter=_TEXT)},
    MESSAGES: {"messages": ChatCounter(path=COUNT_TOKENS, result_field="input_tokens")},
    RESPONSES: {"input": ChatCounter(path="/v1/responses/input_tokens", result_field="input_tokens")},
}
