import pytest

from roundhouse.workloads.node_jobs import avoidance_job, image_pull_job
from tests.support.specs.rendering import Built


@pytest.mark.parametrize(("engines_user", "jobs_user"), [(None, None), (1234, 1234), (0, 65534)])
def test_a_job_runs_as_the_engines_user_unless_that_is_root(engines_user, jobs_user):
    built = Built(podTemplate={"spec": {"securityContext": {"runAsUser": engines_user}}})
    pull = image_pull_job(built.endpoint, built.revision, "node")
    avoidance = avoidance_job(built.endpoint, built.revision, "avoid", "node", "image", 60)
    for job in (pull, avoidance):
        context = job["spec"]["template"]["spec"]["securityContext"]
        assert (context["runAsNonRoot"], context.get("runAsUser")) == (True, jobs_user)
