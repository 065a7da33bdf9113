"""The guide's path: import, apply, and an unchanged client in the cluster calls its old address."""

import json

from hack import cluster, models
from hack.process import wait_until
from tests.support.specs.rendering import roundhouse
from tests.support.specs.tgi_files import IMAGE

CLIENT = """
import json
from urllib.request import Request, urlopen
body = {"inputs": "One, two, three,", "parameters": {"max_new_tokens": 3}}
headers = {"Content-Type": "application/json", "Authorization": "Bearer " + input()}
print(urlopen(Request("http://writer/generate", json.dumps(body).encode(), headers)).read().decode())
"""


def test_an_old_client_keeps_its_address(space, admin_key):
    container = {
        "name": "tgi",
        "image": IMAGE,
        "args": ["--model-id", f"/data/{models.GGUF}", "--max-total-tokens", "256"],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "models"}}],
    }
    old = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "writer"},
        "spec": {"template": {"spec": pod}},
    }
    imported = roundhouse("import", "-", "--engine=llamacpp", "--service", stdin=json.dumps(old))
    assert imported.returncode == 0, imported.stderr
    space.kubectl("apply", "--filename=-", stdin=imported.stdout)
    space.wait_ready("writer-endpoint")

    space.enforce("baseline")
    space.kubectl("run", "client", f"--image={cluster.load_images('toolbox')['toolbox']}")
    wait_until(lambda: space.find("pod", "client")["status"]["phase"] == "Running", "the client's pod", 60)
    answer = space.kubectl("exec", "--stdin", "client", "--", "python3", "-c", CLIENT, stdin=f"{admin_key}\n")
    assert "four" in json.loads(answer)["generated_text"]
