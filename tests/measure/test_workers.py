"""A failed, wrong or hung job costs only itself."""

import os
import time
from contextlib import closing
from dataclasses import replace

import pytest

import ansorlite as al
from ansorlite.measure.builder import Builder
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import Failure, Job, Pool, SetUp, advance
from ansorlite.measure.workers import worker_pool
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.target import TARGETS
from ansorlite.runtime import build
from ansorlite.sketches.space import Space


def test_a_worker_that_dies_or_hangs_is_replaced_and_its_other_jobs_go_on(ray):
    class Fragile:
        def start(self):
            self.base = None

        def learn(self, base):
            self.base = base + 0

        def work(self, what):
            if what == "die":
                os.abort()
            if what == "hang":
                time.sleep(25)
            return self.base + what

    jobs, results = [1, "die", 2, "hang", 3, "raise", 4], {}
    actor, unprepared = ray.remote(num_cpus=0)(Fragile), []
    with closing(Pool(ray, lambda node: actor.remote(), 1)) as pool:
        for what in jobs:
            keep = lambda result, what=what: results.update({what: result})  # noqa: E731
            seconds = 1 if what == "hang" else 60
            pool.submit(Job("work", (what,), seconds, keep, SetUp("base", "learn", (10,))))
        pool.submit(Job("work", (5,), 60, unprepared.append, SetUp("bad", "learn", (None,))))
        while pool.unfinished:
            advance(ray, [pool], 0.1)
    assert [(r.outcome, r.message[:9]) for r in unprepared] == [("unprepared", "TypeError")]
    outcomes = [r.outcome if isinstance(r, Failure) else r for r in map(results.get, jobs)]
    assert outcomes == [11, "crash", 12, "timeout", 13, "crash", 14]
    assert "TypeError" in results["raise"].message


def test_builds_are_cached_and_failures_say_why(ray, monkeypatch):
    target = TARGETS["h100"]
    good = Space(al.tasks.matmul(64, 64, 256).definition, target).candidate().spec
    bad, results = replace(good, source=good.source.replace("tl.dot", "tl.no_such_thing")), []
    with worker_pool(replace(target, shared_memory=64), []) as workers:
        for spec in good, bad:
            workers.build(spec, results.append, patience=5)
            while workers.unfinished:
                workers.advance()
    assert [result.outcome for result in results] == ["too_large", "compile_error"]
    assert "no_such_thing" in results[1].message
    monkeypatch.setattr(build, "compile_with_triton", None)
    assert build.build(good, 90).arch == 90


def test_a_workers_own_trouble_is_not_held_against_a_kernel(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "nice", lambda _: 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    builder = Builder(toolchain(), str(tmp_path / "gone"), {"ANSORLITE_CACHE_MB": "1G"})
    spec = Space(al.tasks.softmax(4, 64).definition, TARGETS["h100"]).candidate().spec
    assert isinstance(builder.build(spec, 90, Limits()), al.Error)
    with pytest.raises(al.Error, match="ANSORLITE_CACHE_MB"):
        builder.start()
