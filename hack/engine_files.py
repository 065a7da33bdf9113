"""Builds the generated files that list the engines, from what each engine states about itself."""

import json
import re
from collections.abc import Iterable

from roundhouse.api.documents import dump_documents
from roundhouse.api.names import Object
from roundhouse.engines.formats import ModelFormat
from roundhouse.engines.metrics import EngineMetrics
from roundhouse.engines.registry import ENGINES, default_engine

_ENGINE_LABEL = "__meta_kubernetes_pod_label_roundhouse_dev_engine"
_IMAGES_KEYS = re.compile(r'("images": \{\s+"type": "object",\s+"propertyNames": \{.*"enum": )\[.*?\]')


def names_module(notice: str) -> str:
    """Return the source of `api/engine_names.py`, through which the API knows the engines."""
    multi_node = sorted(name for name, engine in ENGINES.items() if engine.multi_node)
    return f'''"""The engines' names, for the API, which may not import the engines.

{notice}
"""

from typing import Literal

EngineName = Literal[
{_one_per_line(ENGINES)}]

DEFAULT_ENGINE: EngineName = "{default_engine(ModelFormat.TRANSFORMERS)}"

MULTI_NODE_ENGINES: list[EngineName] = [
{_one_per_line(multi_node)}]
"""The engines that can spread a model over `spec.workers`."""
'''


def with_engine_names(values_schema: str) -> str:
    """Return the chart's values.schema.json with the engines as the keys that `images` allows.

    The rest of that file is written by hand, and keeps its text.
    """
    text, count = _IMAGES_KEYS.subn(lambda found: found[1] + json.dumps(list(ENGINES)), values_schema)
    if count != 1:
        raise ValueError("values.schema.json must list the engines once, in images.propertyNames.enum")
    return text


def monitoring_data(notice: str) -> str:
    """Return the YAML from which the chart's PodMonitor, alerts and dashboard take their engine parts."""
    scraped = {str(name): engine.metrics for name, engine in ENGINES.items() if engine.metrics}
    data = {
        "scraped": list(scraped),
        "relabelings": _relabelings(scraped),
        # Each of these replaces `${name}` in alerts.yaml and dashboard.yaml.
        "placeholders": {
            "runningRequestMetrics": _any_of(metrics.running_requests for metrics in scraped.values()),
            "waitingRequestMetrics": _any_of(metrics.waiting_requests for metrics in scraped.values()),
            "missingRequestMetrics": _describe_missing_metrics(),
        },
        "panels": [
            {
                "title": panel.title,
                "unit": panel.unit,
                "queries": [{"legend": panel.legend, "expr": panel.query}],
            }
            for metrics in scraped.values()
            for panel in metrics.panels
        ],
    }
    return f"# {notice}\n{dump_documents([data])}"


def _relabelings(scraped: dict[str, EngineMetrics]) -> list[Object]:
    """Return the Prometheus relabelings that send a scrape to an engine's own metrics port or path."""
    rules: list[Object] = []
    if any(metrics.own_port_only_without_files for metrics in scraped.values()):
        # A pod's generated files are in its annotations, so this marks the pods that have any.
        has_files = "__meta_kubernetes_pod_annotationpresent_file_roundhouse_dev_.+"
        rules.append({"action": "labelmap", "regex": has_files, "replacement": "__tmp_has_files"})
    for name, metrics in scraped.items():
        if metrics.port:
            labels = {_ENGINE_LABEL: name}
            if metrics.own_port_only_without_files:
                labels["__tmp_has_files"] = ""
            labels["__address__"] = "(.+):[0-9]+"
            rules.append(_replace_label("__address__", f"${{1}}:{metrics.port}", where=labels))
        if metrics.path != EngineMetrics.path:
            rules.append(_replace_label("__metrics_path__", metrics.path, where={_ENGINE_LABEL: name}))
    return rules


def _replace_label(label: str, value: str, *, where: dict[str, str]) -> Object:
    """Return a relabeling that sets `label` on targets whose labels match the regexes in `where`."""
    return {
        "action": "replace",
        "sourceLabels": list(where),
        "regex": ";".join(where.values()),
        "replacement": value,
        "targetLabel": label,
    }


def _describe_missing_metrics() -> str:
    """Return the sentences that tell the dashboard's reader which engines report no request counts."""
    unscraped = [engine.title for engine in ENGINES.values() if not engine.metrics]
    sentences = []
    if len(unscraped) == 1:
        sentences.append(f"{unscraped[0]} is not scraped.")
    elif unscraped:
        sentences.append(f"{', '.join(unscraped[:-1])} and {unscraped[-1]} are not scraped.")
    for engine in ENGINES.values():
        if engine.metrics and engine.metrics.waiting_requests and not engine.metrics.running_requests:
            sentences.append(f"{engine.title} reports only those that wait.")
    return " ".join(sentences)


def _any_of(metric_names: Iterable[str | None]) -> str:
    """Return a PromQL regex that matches each of the names that are given."""
    return "|".join(name for name in metric_names if name)


def _one_per_line(names: Iterable[str]) -> str:
    """Return the items of a Python list of strings, as ruff formats them."""
    return "".join(f'    "{name}",\n' for name in names)
