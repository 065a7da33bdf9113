"""`roundhouse crds`."""


def crds() -> None:
    """Print the CustomResourceDefinitions."""
    from roundhouse.api.crd import definitions
    from roundhouse.api.documents import dump_documents

    print(dump_documents(definitions()), end="")
