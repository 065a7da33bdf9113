"""The flags of `roundhouse doctor`."""

import json
from typing import Annotated

import typer

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import Target, check_model_name
from roundhouse.cli.commands.doctor.findings import (
    Finding,
    any_broken,
    format_finding,
    format_summary,
    to_json_document,
)
from roundhouse.cli.options import Context, Format, GatewayNamespace, Namespace, Output, Url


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

    from roundhouse.cli.commands.doctor.gather.request import RequestFlags
    from roundhouse.cli.commands.doctor.run import Doctor

    target = Target.from_flags(
        url=url, context=context, gateway_namespace=gateway_namespace, namespace=namespace
    )
    if name is not None:
        check_model_name(name, namespace)
    if prompt is not None and not (name and request):
        raise InputError("--prompt needs a NAME, and cannot go with --no-request")
    if prompt is not None and prompt != prompt.encode(errors="replace").decode():
        raise InputError("--prompt is not UTF-8 text")
    findings: list[Finding] = []

    def on_finding(finding: Finding) -> None:
        """Keep a finding for the end of the run. With text output, also print the finding at once."""
        findings.append(finding)
        if output is Format.TEXT:
            print(format_finding(finding), flush=True)

    request_flags = RequestFlags(prompt=prompt, max_tokens=max_tokens, timeout=timeout) if request else None
    asyncio.run(Doctor(target, on_finding).run(name, request_flags))
    if output is Format.JSON:
        print(json.dumps(to_json_document(findings), indent=2))
    else:
        print(format_summary(findings))
    if any_broken(findings):
        raise typer.Exit(1)
