"""An API server in memory, so that a test can choose the order of everything and turn the clock."""

import copy
import itertools
import random

from kubetrain_operator.runtime.client import ApiError
from tests.operator.world import START, admit, request_deletion


class Killed(BaseException):
    """The operator's process ends here."""


class Server:
    """Keeps what the operator leans on: versions, name conflicts, preconditions and graceful deletion."""

    def __init__(self, job, after_write):
        self.now, self.job, self.pods = START, job, {}
        self.watches = []  # One list for each operator, of the events that it has yet to get.
        self._versions, self._uids, self._after_write = itertools.count(2), itertools.count(), after_write

    def changed(self, kind, body, deleted=False):
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        for watch in self.watches:
            watch.append((kind, copy.deepcopy(body), deleted))
        self._after_write()
        return body

    def delete_pod(self, pod, force=False):
        if force or pod["status"]["phase"] in ("Succeeded", "Failed") or "nodeName" not in pod["spec"]:
            del self.pods[pod["metadata"]["name"]]
            return self.changed("Pod", pod, deleted=True)
        if "deletionTimestamp" not in pod["metadata"]:
            request_deletion(pod, self.now)
        return self.changed("Pod", pod)

    def answer(self, method, path, body):
        plural, name = [*path.partition("/default/")[2].split("/"), None][:2]
        if method == "GET" and not name:
            items = {"pods": list(self.pods.values()), "trainingjobs": [self.job]}.get(path.rpartition("/")[2], [])
            return {"items": items, "metadata": {"resourceVersion": str(next(self._versions))}}
        if plural == "trainingjobs":
            return self.job if method == "GET" else self._put_status(body)
        if plural != "pods":
            return body
        if method == "POST":
            return self._create_pod(body)
        if name not in self.pods:
            raise ApiError(404, "not found")
        pod = self.pods[name]
        if method == "DELETE":
            if body["preconditions"]["uid"] != pod["metadata"]["uid"]:
                raise ApiError(409, "another pod has the name")
            return self.delete_pod(pod, force="gracePeriodSeconds" in body)
        if method == "PATCH":
            pod["metadata"]["annotations"].update(body["metadata"].get("annotations", {}))
            pod["spec"].update(body.get("spec", {}))
            self.changed("Pod", pod)
        return pod

    def _put_status(self, body):
        if body["metadata"]["resourceVersion"] != self.job["metadata"]["resourceVersion"]:
            raise ApiError(409, "the object has been modified")
        self.job["status"] = body["status"]
        return self.changed("TrainingJob", self.job)

    def _create_pod(self, body):
        name = body["metadata"]["name"]
        if name in self.pods:
            raise ApiError(409, "already exists")
        self.pods[name] = admit(body, self.now)
        self.pods[name]["metadata"]["uid"] = f"uid-{next(self._uids)}"
        return self.changed("Pod", self.pods[name])


class UnreliableClient:
    """Before each request the world may move on. Around each write the operator may die, or lose the answer."""

    def __init__(self, server: Server, dice: random.Random, meanwhile):
        self.server, self.dice, self.meanwhile, self.trouble = server, dice, meanwhile, 0.12

    async def request(self, method, path, body=None, /, **query):
        self.meanwhile()
        self._maybe_fail(method)
        answer = copy.deepcopy(self.server.answer(method, path, copy.deepcopy(body)))
        self._maybe_fail(method)
        return answer

    def _maybe_fail(self, method):
        if method != "GET" and self.dice.random() < self.trouble:
            raise self.dice.choice([Killed(), ApiError(0, "no answer")])
