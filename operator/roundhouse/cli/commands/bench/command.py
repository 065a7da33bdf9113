"""The flags of `roundhouse bench`."""

from pathlib import Path
from typing import Annotated

import typer

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import KEY_VARIABLE, Target
from roundhouse.cli.options import Context, Format, GatewayNamespace, Namespace, Output, Url


def bench(
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="NAME", help="Repeat it to compare. By default the only one."),
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help=f"Any OpenAI address, in place of the gateway. The key comes from {KEY_VARIABLE}.",
        ),
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Requests for each model. By default 10, or 3 times --concurrency."
        ),
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Requests at once.")] = 1,
    prompt_words: Annotated[
        int, typer.Option(metavar="N", min=1, max=1_000_000, help="Random words in each prompt.")
    ] = 100,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest answer.")] = 128,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write a report with plots.")
    ] = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
    url: Url = None,
) -> None:
    """Time models in turn. Gives time to first token, time between tokens and tokens a second."""
    from roundhouse.cli.commands.bench.run import run_benchmark
    from roundhouse.cli.commands.bench.server import BenchServer
    from roundhouse.cli.commands.bench.workload import Workload

    if base_url is None:
        target = Target.from_flags(
            url=url, context=context, gateway_namespace=gateway_namespace, namespace=namespace
        )
        server = BenchServer(target)
    elif context or namespace:
        raise InputError("--base-url needs no cluster: leave out --context and -n")
    else:  # --url and --gateway-namespace are ignored, since they may come from the environment
        server = BenchServer.from_base_url(base_url)
    runs = runs or max(10, 3 * concurrency)
    workload = Workload(
        runs=runs, concurrency=min(concurrency, runs), prompt_words=prompt_words, max_tokens=max_tokens
    )
    run_benchmark(server, models or [], workload, output=output, html=html)
