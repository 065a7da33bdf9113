"""Label and field selectors, as a query string gives them."""


def matches_labels(item, selector):
    """Tell whether the object meets each comma-separated term: `key`, `!key`, `key=value`, `key!=value`."""
    labels = item["metadata"].get("labels", {})
    return all(_meets(labels, term) for term in selector.split(",") if term)


def matches_fields(item, selector):
    """Tell whether the object meets each comma-separated `dotted.path=value`."""
    terms = (term.split("=", 1) for term in selector.split(",") if term)
    return all(_field(item, path) == value for path, value in terms)


def _meets(labels, term):
    if "!=" in term:
        key, value = term.split("!=", 1)
        return labels.get(key) != value
    if "=" in term:
        key, value = term.split("=", 1)
        return labels.get(key) == value
    if term.startswith("!"):
        return term[1:] not in labels
    return term in labels


def _field(item, path):
    for name in path.split("."):
        item = (item or {}).get(name)
    return item
