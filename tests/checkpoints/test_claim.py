"""One job at a time has a mirror, however the jobs' starts and ends fall."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import claim, mirrored_records
from robust_trainer.storage.remote import Remote
from tests import drivers, faults, tiny


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_SECONDS", 0.1)


def is_granted(one):
    try:
        one.take()
    except CheckpointError:
        one.release()
        return False
    return True


def test_of_jobs_that_all_see_each_other_exactly_one_goes_on(tmp_path):
    all_have_claimed = threading.Barrier(3)
    listings = []

    def meet(call, _):
        if call == "ls" and len(listings) < 3:
            listings.append(call)
            all_have_claimed.wait(60)

    url = drivers.faulty(tmp_path, meet)
    claims = [claim.Claim(Remote(url)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(is_granted, claims)) == 1
    for one in claims:
        one.release()
    assert is_granted(later := claim.Claim(Remote(url)))
    later.release()


def test_a_job_in_its_preflight_already_has_the_mirror(tmp_path):
    def launch_another(_):
        with pytest.raises(CheckpointError, match="Another live job is mirroring"):
            tiny.ours(tmp_path / "b", checkpoint_mirror=url).train(resume_from_checkpoint=True)
        refused.append(True)

    refused = []
    url = (tmp_path / "mirror").as_uri()
    first = tiny.ours(tmp_path / "a", checkpoint_mirror=url, max_steps=1)
    first.add_preflight_check(launch_another)
    first.train(resume_from_checkpoint=True)
    assert refused and faults.status(tmp_path / "mirror")["state"] == "finished"


def test_a_job_that_was_cut_off_yields_to_the_one_that_took_over(tmp_path):
    def outage(*_):
        if is_cut_off:
            raise ConnectionError("no route")

    is_cut_off = False
    first = claim.Claim(Remote(drivers.faulty(tmp_path, outage)))
    first.take()
    with first._lock:
        is_cut_off = True
    (path,) = tmp_path.glob("_robust/claims/*.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "heartbeat": 0}))
    second = claim.Claim(Remote(tmp_path.as_uri()))
    second.take()
    is_cut_off = False
    first._renewed = 0
    with pytest.raises(CheckpointError, match="taken it over"):
        first.confirm()
    second.confirm()
    first.release()
    second.release()


def test_a_claim_that_cannot_be_read_does_not_pass_for_a_dead_jobs(tmp_path):
    def refuse_reads(call, _):
        if call == "rb":
            raise OSError("slow down")

    first = claim.Claim(Remote(tmp_path.as_uri()))
    first.take()
    second = claim.Claim(Remote(drivers.faulty(tmp_path, refuse_reads)))
    with pytest.raises(OSError, match="slow down"):
        second.take()
    second.release()
    first.release()


def test_a_status_that_was_cut_short_in_mid_read_is_read_again(tmp_path):
    versions = [b'{"step": 10}', b'{"step": 10']
    (tmp_path / "status.json").touch()
    url = drivers.faulty(tmp_path, lambda *_: (tmp_path / "status.json").write_bytes(versions.pop()))
    assert mirrored_records.read(Remote(url), "status.json") == b'{"step": 10}'
