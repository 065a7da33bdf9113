"""The two ways to patch an object that the operator uses. Neither changes its arguments."""

# Server-side apply merges these lists entry by entry, and replaces any other list whole.
_LIST_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ownerReferences": "uid",
}
_ATOMIC_MAPS = {"selector", "podSelector", "nodeSelector"}


def merge_patch(live, patch):
    """Return `live` after a JSON merge patch (RFC 7386): None removes a field, and lists are replaced."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(live) if isinstance(live, dict) else {}
    for field, value in patch.items():
        if value is None:
            merged.pop(field, None)
        else:
            merged[field] = merge_patch(merged.get(field), value)
    return merged


def server_side_apply(live, applied, last_applied, field=""):
    """Return `live` after a forced apply by one field manager.

    What the manager applied last time and now leaves out is removed. What others have set stays.
    """
    if isinstance(applied, list) and field in _LIST_KEYS:
        lists = (live or [], applied, last_applied or [])
        by_key = [{entry[_LIST_KEYS[field]]: entry for entry in entries} for entries in lists]
        return list(server_side_apply(*by_key).values())
    if not isinstance(applied, dict) or not isinstance(live, dict) or field in _ATOMIC_MAPS:
        return applied
    last_applied = last_applied or {}
    merged = {
        name: server_side_apply(live.get(name), value, last_applied.get(name), name)
        for name, value in applied.items()
        if value is not None
    }
    others = {name: value for name, value in live.items() if name not in applied and name not in last_applied}
    return merged | others
