"""What a job's pods get, and that they go when it does."""

import pytest

from tests.cluster.kube import BUSYBOX, WAITS, apply, eventually, kubectl, names, shell


@pytest.mark.parametrize("pattern", ["{}" + "x" * 52, "7.{}.with.dots"], ids=["63 characters", "a digit and dots"])
def test_a_job_with_an_awkward_name_runs_and_its_pods_find_replica_0(start, name, pattern):
    leader = "mkdir /tmp/www; echo hello > /tmp/www/index.html; httpd -h /tmp/www -p $PET_MASTER_PORT; " + WAITS
    # A static busybox resolves names only in nslookup.
    address = "$(nslookup -type=a $PET_MASTER_ADDR.default.svc.cluster.local | awk '/^Address: / {print $2}')"
    follower = f'until ip={address}; [ "$ip" ] && wget -q -O - http://$ip:$PET_MASTER_PORT; do sleep 0.5; done'
    script = f"if [ $PET_NODE_RANK = 0 ]; then {leader}; else {follower}; fi"
    job = start(shell(script, replicas=2), pattern.format(name))

    pods = eventually(job.pods, lambda pods: [pod["status"]["phase"] for pod in pods] == ["Running", "Succeeded"])
    assert job.log(pods[1]).endswith("hello\n")
    assert job.until(replicas=1)["phase"] == "Running", "success needs every replica"
    job.kubectl("delete", "pod", names(pods)[1])  # Its work is done, so this is no loss.
    job.finish(pods[0])
    assert job.until(phase="Succeeded")["restarts"] == 0


def test_every_pod_field_reaches_the_pod(start, namespace):
    def named(kind, **fields):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "mine", "namespace": namespace}, **fields}

    apply(named("ConfigMap", data={"run.sh": "#!/bin/sh\necho from source", ".rc": "dot"}), named("ServiceAccount"))
    apply(named("Secret", stringData={"FROM_SECRET": "secret"}))
    toleration = {"key": "example.com/taint", "operator": "Exists"}
    spec = shell(
        WAITS,
        devices=3,
        resources={"requests": {"cpu": "10m"}, "limits": {"memory": "64Mi"}},
        env=[{"name": "PLAIN", "value": "plain"}],
        envFrom=[{"secretRef": {"name": "mine"}}],
        volumes=[{"name": "data", "configMap": {"name": "mine"}}],
        volumeMounts=[{"name": "data", "mountPath": "/data"}],
        nodeSelector={"kubernetes.io/os": "linux"},
        tolerations=[toleration],
        serviceAccountName="mine",
        imagePullSecrets=[{"name": "mine"}],
        terminationGracePeriodSeconds=7,
        source={"configMap": "mine"},
        output="/tmp/out",
        podTemplate={
            "metadata": {"labels": {"team": "vision"}},
            "spec": {"containers": [{"name": "trainer", "env": [{"name": "LAST", "value": "last"}]}]},
        },
    )
    job = start(spec, namespace=namespace, labels={"project": "cats"})
    job.until(phase="Running", state="RUNNING")
    (pod,) = job.pods()

    variables = "$PLAIN $FROM_SECRET $LAST $KUBETRAIN_OUTPUT $PET_NNODES $PET_NPROC_PER_NODE"
    seen = job.exec(pod, f"./run.sh; cat .rc /data/.rc; echo; echo {variables}; touch new ~/new /tmp/new; id -u")
    assert seen.splitlines() == ["from source", "dotdot", "plain secret last /tmp/out 1 3", "65532"]
    assert job.exec(pod, "test -e /var/run/secrets || echo no token") == "no token\n"
    assert pod["metadata"]["labels"].items() >= {"team": "vision", "project": "cats"}.items()
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "64Mi"}
    assert toleration in pod["spec"]["tolerations"]
    for field in ("nodeSelector", "serviceAccountName", "imagePullSecrets", "terminationGracePeriodSeconds"):
        assert pod["spec"][field] == spec[field]


def test_no_text_of_a_spec_is_interpreted(start):
    words = ["$$", "$(date)", "$(PET_NNODES)", "$(A)", "; rm -rf / `id` '\"", "$(KUBETRAIN_OUTPUT)"]
    spec = {"image": BUSYBOX, "command": ["printf", r"%s\n", *words], "env": [{"name": "A", "value": "a b"}]}
    job = start({**spec, "output": "/tmp/$(HOME) $$x"})
    job.until(phase="Succeeded")
    assert job.log(job.pods()[0]).splitlines() == ["$$", "$(date)", "1", "a b", words[4], "/tmp/$(HOME) $$x"]


def test_a_second_container_that_sleeps_for_ever_does_not_keep_the_job_or_its_pod(start):
    sleeper = {"name": "sleeper", "image": BUSYBOX, "command": ["sleep", "inf"]}
    job = start(shell("echo done", podTemplate={"spec": {"containers": [sleeper]}}))
    job.until(phase="Succeeded", state="FINISHED")
    eventually(job.live_pods, lambda pods: not pods, seconds=60)  # Well within the grace period of 120 s.
    assert job.log(job.pods()[0]) == "done\n"


def test_deleting_a_job_removes_all_that_it_made_and_its_name_can_be_used_at_once(start):
    lingering = shell(f"trap '' TERM; {WAITS}", replicas=2, terminationGracePeriodSeconds=5)
    job = start(lingering)
    job.until(phase="Running")
    old = set(names(job.pods() + job.children("services")))
    assert len(old) == 3

    job.kubectl("delete", "tj", job.name)
    start(shell(WAITS), job.name)
    assert job.until(phase="Running")["columns"]["pods"] == "1/1"
    eventually(lambda: old & set(names(job.pods() + job.children("services"))), lambda left: not left)
    assert job.status["restarts"] == 0

    job.kubectl("delete", "tj", job.name, "--cascade=foreground")
    assert job.pods() + job.children("services") == []


def test_kubectl_get_has_the_columns(start):
    job = start(shell(WAITS, replicas=2, nodeSelector={"no": "such-node"}))
    job.until(reason="Unschedulable")
    header, row = kubectl("get", "tj", job.name, "--namespace", "default").splitlines()
    assert header.split() == ["NAME", "PHASE", "STATE", "PODS", "ITERATION", "LOSS", "ETA", "RESTARTS", "REASON", "AGE"]
    assert row.split()[:-1] == [job.name, "Pending", "INITIALIZING", "0/2", "0", "Unschedulable"]
