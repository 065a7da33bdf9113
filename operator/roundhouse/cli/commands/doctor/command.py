"""`roundhouse doctor`."""

import json
from typing import Annotated

import typer

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import GatewayNamespace, Namespace, Target, Url, full_name
from roundhouse.cli.commands.doctor.findings import Finding, State, document_of, summary_of, text_of
from roundhouse.cli.options import Context, Format, Output


def doctor(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A model to look into, or NAME@NAMESPACE.")
    ] = None,
    request: Annotated[bool, typer.Option(help="Follow one request, which wakes a sleeping model.")] = True,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The request's prompt.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, metavar="N", help="The longest answer.")] = 64,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, metavar="SECONDS", help="How long the request may take.")
    ] = 300,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
    url: Url = None,
) -> None:
    """Say what is broken or slow, and what to try."""
    import asyncio

    from roundhouse.cli.commands.doctor.run import visit
    from roundhouse.cli.commands.doctor.trace_request import Question

    target = Target.of(url, context, gateway_namespace, namespace)
    if name is not None:
        full_name(name, namespace, None)  # a bad name is refused before anything connects
    if prompt is not None and not (name and request):
        raise InputError("--prompt needs a NAME, and cannot go with --no-request")
    if prompt is not None and prompt != prompt.encode(errors="replace").decode():
        raise InputError("--prompt is not UTF-8 text")
    findings: list[Finding] = []

    def tell(*found: Finding) -> None:
        findings.extend(found)
        if found and output is Format.TEXT:
            print(*map(text_of, found), sep="\n", flush=True)

    asyncio.run(visit(target, name, Question(prompt, max_tokens, timeout) if request else None, tell))
    print(json.dumps(document_of(findings), indent=2) if output is Format.JSON else summary_of(findings))
    if any(each.state is State.BROKEN for each in findings):
        raise typer.Exit(1)
