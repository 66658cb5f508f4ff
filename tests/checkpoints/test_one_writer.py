import json
import os
import threading
import time

import pytest

import kubetrain as kt
from kubetrain.conformance.ranks import RankFailed, on_ranks
from kubetrain.session import waiting
from kubetrain.state import lock
from kubetrain.state.lock import Holder, LockLost, OutputLock
from kubetrain.state.storage import open_storage
from tests.support.outages import on_warning
from tests.support.processes import until
from tests.support.tasks import Line, at, fit, sigterm_at


@pytest.fixture(autouse=True)
def quick_renewal(monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)


@pytest.fixture
def held(tmp_path):
    holder = OutputLock(open_storage(str(tmp_path)), Holder(name="the job team/first", job="uid", generation=2))
    holder.take()
    yield holder
    holder.release()


@pytest.mark.serial
def test_a_second_writer_is_refused_with_the_holders_name(tmp_path, held):
    with pytest.raises(kt.MisconfigurationException, match="in use by the job team/first"):
        fit(output=tmp_path)
    assert {path.name for path in tmp_path.iterdir() if "draft" not in path.name} == {".claim.json", ".fence.json"}
    held.confirm()


def test_an_older_generation_of_the_job_is_refused(tmp_path, held):
    with pytest.raises(kt.MisconfigurationException, match="in use"):
        OutputLock(open_storage(str(tmp_path)), Holder(name="ghost", job="uid", generation=1)).take()


def test_an_older_generation_is_refused_even_after_the_newer_has_let_go(tmp_path, held):
    held.release()
    with pytest.raises(kt.MisconfigurationException, match="in a later generation"):
        OutputLock(open_storage(str(tmp_path)), Holder(name="ghost", job="uid", generation=1)).take()
    another = OutputLock(open_storage(str(tmp_path)), Holder(name="another", job="other uid", generation=1))
    another.take()
    another.release()


@pytest.mark.serial
def test_a_newer_generation_takes_over_even_from_a_holder_that_still_renews(tmp_path, held):
    newer = OutputLock(open_storage(str(tmp_path)), Holder(name="restarted", job="uid", generation=3))
    newer.take()
    with pytest.raises(LockLost, match="restarted"):
        until(held.confirm)
    held.release()
    newer.confirm()
    newer.release()


@pytest.mark.serial
@pytest.mark.parametrize("where", ["in a pod", "on this machine"])
def test_a_job_that_is_applied_again_waits_for_its_old_pods_to_save_and_resumes(tmp_path, monkeypatch, where):
    fit(output=tmp_path, extensions=[sigterm_at(4)])
    old = OutputLock(open_storage(str(tmp_path)), Holder(name="the job team/first", job="old uid", generation=3))
    old.take()
    if where == "on this machine":
        old.announce_end()
    new = Holder(name="the job team/first", job="new uid", generation=1, is_in_a_pod=where == "in a pod")
    monkeypatch.setattr("kubetrain.session.output.OutputLock", lambda storage, _: OutputLock(storage, new))
    with on_warning("still in use by an earlier run", old.release) as waits:
        assert (len(fit(output=tmp_path).task.seen), len(waits)) == (2, 1)


def elsewhere(**changes):
    return json.dumps(
        {"name": "a pod on a lost node", "machine": "other", "token": "t", "renewed": time.time()} | changes
    )


@pytest.mark.parametrize(
    "content", [elsewhere(), elsewhere(renewed=time.time() + 10**6), ""], ids=["lost", "fast clock", "torn"]
)
@pytest.mark.serial
def test_a_dead_holders_claim_expires(tmp_path, monkeypatch, content):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.2)
    (tmp_path / ".claim.json").write_text(content)
    assert (fit(output=tmp_path).state, (tmp_path / ".claim.json").exists()) == ("FINISHED", False)


@pytest.mark.serial
def test_of_many_that_start_at_once_exactly_one_gets_the_output(tmp_path):
    winners, start = [], threading.Barrier(6)

    def contend():
        contender = OutputLock(open_storage(str(tmp_path)), None)
        start.wait()
        try:
            contender.take()
            winners.append(contender)
        except kt.MisconfigurationException:
            pass

    threads = [threading.Thread(target=contend) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1
    winners[0].release()


def test_a_writer_that_has_lost_its_claim_commits_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 600)
    usurp = kt.make_extension(at(2))(lambda _: (tmp_path / ".claim.json").write_text(elsewhere()))
    with pytest.raises(LockLost, match="a pod on a lost node"):
        fit(output=tmp_path, checkpoint={"trigger": "3 iterations"}, extensions=[usurp])
    assert [*tmp_path.rglob("manifest.json"), *tmp_path.glob("model.*")] == []


def test_an_output_that_cannot_be_written_is_found_out_before_training(tmp_path):
    (tmp_path / "file").touch()
    task = Line()
    with pytest.raises(kt.MisconfigurationException, match=r"output: rank 0 cannot write to .*file/run"):
        fit(task, output=tmp_path / "file/run")
    assert task.seen == []


@pytest.mark.slow
def test_an_output_that_one_rank_does_not_share_is_found_out_before_training(tmp_path):
    def train():
        (own := tmp_path / os.environ["RANK"]).mkdir()
        os.chdir(own)
        waiting.STALE_SECONDS = 0.1
        fit(output="runs", extensions=[lambda _: os._exit(1)])

    with pytest.raises(RankFailed, match=r"rank 1 does not see what rank 0 wrote.*ReadWriteMany"):
        on_ranks(train, 2)
