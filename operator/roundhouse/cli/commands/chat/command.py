"""The flags of `roundhouse chat`."""

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import Target, check_model_name
from roundhouse.cli.options import (
    Context,
    GatewayNamespace,
    MaxTokens,
    ModelName,
    Namespace,
    Prompt,
    System,
    Temperature,
    Url,
)


def chat(
    name: ModelName,
    prompt: Prompt = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    namespace: Namespace = None,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
    url: Url = None,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from roundhouse.cli.commands.chat.prompts import read_prompt
    from roundhouse.cli.commands.chat.request import ChatOptions
    from roundhouse.cli.commands.chat.session import ChatSession

    target = Target.from_flags(
        url=url, context=context, gateway_namespace=gateway_namespace, namespace=namespace
    )
    check_model_name(name, namespace)
    options = ChatOptions(system=system, max_tokens=max_tokens, temperature=temperature)
    text = read_prompt(prompt or [])
    if text == "":
        raise InputError("there is nothing to ask: give a PROMPT, pipe one in, or use a terminal")
    ChatSession(name, target, options).run(text)
