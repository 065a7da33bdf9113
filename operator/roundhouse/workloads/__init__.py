"""Pure builders of the objects that an endpoint owns.

`revisions.build_revision` turns a spec into pod templates, with launch/, pod/ and multinode/. children.py and
multinode/objects.py then wrap a revision in Deployments, StatefulSets, Services and policies.
"""
