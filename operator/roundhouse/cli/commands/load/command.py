"""`roundhouse load` and `roundhouse unload`."""

from roundhouse.cli.client.target import GatewayNamespace, ModelName, Namespace, Target, Url
from roundhouse.cli.options import Context, Format, Output


def load(
    name: ModelName,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
    url: Url = None,
) -> None:
    """Wake a model now, and show its progress until it answers."""
    from roundhouse.cli.commands.load.wait import change

    change("load", name, Target.of(url, context, gateway_namespace, namespace), output)


def unload(
    name: ModelName,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
    url: Url = None,
) -> None:
    """Put a model to sleep now. Its requests finish, and the next one wakes it."""
    from roundhouse.cli.commands.load.wait import change

    change("unload", name, Target.of(url, context, gateway_namespace, namespace), output)
