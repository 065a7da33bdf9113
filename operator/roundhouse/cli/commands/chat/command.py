"""`roundhouse chat`."""

from typing import Annotated

import typer

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import GatewayNamespace, ModelName, Namespace, Target, Url, full_name
from roundhouse.cli.options import Context

Prompt = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PROMPT]", help="Answer this, followed by any piped input, and exit."),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")]
MaxTokens = Annotated[int | None, typer.Option(metavar="N", min=1, help="The longest answer.")]
Temperature = Annotated[
    float | None, typer.Option(metavar="T", min=0, help="0 always picks the likeliest token.")
]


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
    from roundhouse.cli.commands.chat.session import Manner, question_in, talk

    target = Target.of(url, context, gateway_namespace, namespace)
    full_name(name, namespace, None)  # a bad name is refused before anything connects
    manner, question = Manner(system, max_tokens, temperature), question_in(prompt or [])
    if question == "":
        raise InputError("there is nothing to ask: give a PROMPT, pipe one in, or use a terminal")
    talk(name, target, manner, question)
