"""The last stage: choosing among each task's finalists by timing the whole network.

A kernel that wins alone may lose between its neighbours, with which it shares the cache and, by
dependent launch, the multiprocessors.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ansorlite.compiler.assembly import plan_of
from ansorlite.compiler.database import Choice, switched_calls, taken_alternatives
from ansorlite.cost_model.examples import describe
from ansorlite.errors import Error
from ansorlite.ir.extents import Sizes
from ansorlite.ir.graph import Alternative, Call, Program
from ansorlite.measure.pool import Failure, Job, SetUp
from ansorlite.plan.graph_branches import MOST_TRACKS
from ansorlite.plan.plan import Plan
from ansorlite.runtime.tensors import Array
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate
from ansorlite.tasks.scheduler import Offer
from ansorlite.tasks.task import Task

_FINALISTS = 12
_NEIGHBOURS = 9
_LEAST_GAIN = 0.0005
_QUICK_PASSES = 12  # After these, a pass follows only on more trials.
_LAST_ROUNDS = 21
#: These act on the kernels before and after, so timing a kernel alone says least about them.
_NEIGHBOURLY = ("overlap", "prefetch", "early_loads", "backwards")


class NetworkTuner:
    def __init__(
        self,
        tuner: Tuner,
        program: Program,
        chosen: Choice,
        sizes: Sizes,
        inputs: Mapping[str, Array],
        weights: Any,
    ) -> None:
        """Only the calls that run at these sizes are timed. `weights` refers to Ray's copy."""
        self.chosen, self._tuner, self._program = chosen, tuner, program
        self.sizes, self.weights = sizes, weights
        self._running = [n for n, call in enumerate(program.calls) if call.runs_at(sizes)]
        self._at_sizes = replace(program.at(sizes), constants={})
        #: The latest timings of what is chosen.
        self.times_us: Sequence[float] = ()
        network = self._plan(chosen), dict(inputs), str(id(program.constants)), weights
        self._loaded = SetUp(object(), "load_network", network)
        self._overlaps = tuner.workers.target.has_dependent_launch
        self._contested: set[str] = set()
        self._offers: dict[Offer, list[Alternative]] = defaultdict(list)
        for alternative in program.alternatives:
            self._offers[Offer.of(program, alternative)].append(alternative)
        #: The digests of each set of kernels with which alternatives were switched.
        self._tried: set[frozenset[str]] = set()
        self._waiting: dict[str, int] = dict.fromkeys(tuner.searches, 0)
        #: The run's age after which no contest begins, or waits for its kernels.
        self._until = math.inf

    def improve(
        self, keys: Collection[str], trials: float, until: float, *, with_tracks: bool
    ) -> None:
        """Pass over those tasks, largest first. While one is timed, others' challengers compile.

        All sizes have one number of graph branches, so only one of them chooses it.
        """
        self._until, neighbours = until, defaultdict[str, list[Candidate]](list)
        for number in itertools.count():
            if number >= _QUICK_PASSES and not self._search_further(keys):
                return
            self._contest_alternatives()
            if number < 2 and not self._is_late:
                self._contest_whole(with_tracks)
            tasks = self._largest_first(keys)
            for place, task in enumerate(tasks):
                if not self._is_ready(task):
                    return
                for later in tasks[place + 1 : place + 2]:
                    self._build_variants(later, self._challengers(later, neighbours[later.key]))
                challengers = self._challengers(task, neighbours[task.key])
                self._contest(self._with_kernels(task, self._served_calls(task), challengers))
                self._contested.update(c.spec.digest for c in challengers)
                if self._is_late:
                    return
                if number % 2:
                    self._contest_sites(task)
                elif number and self._overlaps:
                    self._contest_occupancy_cap(task)
                neighbours[task.key] = self._neighbours(task, trials)

    def _challengers(self, task: Task, neighbours: Sequence[Candidate]) -> list[Candidate]:
        finalists = self._tuner.finalists(task, _FINALISTS)
        new = (candidate for candidate in finalists if candidate.spec.digest not in self._contested)
        return list(dict.fromkeys([*neighbours, *new]))

    def _build_variants(self, task: Task, challengers: Sequence[Candidate]) -> None:
        """A call that rounds, or loads a tensor's address, runs another kernel than the trial's."""
        for version in self._with_kernels(task, calls := self._served_calls(task), challengers):
            own = [x.spec for x in self._plan(version).launches if x.definition == task.definition]
            if all(spec is version.candidates[calls[0]].spec for spec in own):
                return
            self._tuner.build_ahead(own)

    def _largest_first(self, keys: Collection[str]) -> list[Task]:
        """Those of the tasks that are launched now."""
        progress, calls = self._tuner.scheduler.progress, self._launched_calls().values()
        counts = Counter(call.definition.key for call in calls)
        launched = (task for task in self._tuner.tasks if task.key in keys and counts[task.key])
        return sorted(launched, key=lambda task: -counts[task.key] * progress[task.key].best)

    def _search_further(self, keys: Collection[str]) -> bool:
        """Give half of the time left to trials. False if that found nothing to try."""
        tuner, before = self._tuner, self._tuner.started
        halfway = min((tuner.run.elapsed + self._until) / 2, tuner.last_call)
        if tuner.meanwhile:
            tuner.search(math.inf, lambda: halfway, keys)
        return tuner.started > before

    def _is_ready(self, task: Task) -> bool:
        """Wait for the task's trials to end, unless time runs out first."""
        self._tuner.wait(lambda: not self._waiting[task.key] or self._is_late)
        return not self._is_late

    @property
    def _is_late(self) -> bool:
        return self._tuner.run.elapsed > self._until

    def _plan(self, version: Choice) -> Plan:
        return plan_of(self._at_sizes, self._tuner.workers.target, version.of_calls(self._running))

    def times(
        self, versions: Sequence[Choice], rounds: int, until: float = math.inf
    ) -> list[list[float]] | None:
        """Each version's times, or None if one of them cannot run, or is not built by `until`."""
        plans = list(map(self._plan, versions))
        times = self._ask("time_networks", plans, plans, rounds, until=until)
        return None if isinstance(times, Failure) else list(times)

    def against_defaults(self, *, is_late: bool) -> tuple[Sequence[float], Sequence[float]]:
        """Fresh timings of what is chosen, and of the default schedules if those can run.

        If it `is_late`, they are left out unless each has had its trial, and so is built.
        """
        tuner, program = self._tuner, self._program
        defaults = {d: tuner.searches[d.key].space.candidate() for d in program.weights}
        harmless = ("ok", "wrong") if is_late else (None, "ok", "wrong")
        can_run = all(
            tuner.database.verdicts(d).get(c.spec.digest) in harmless for d, c in defaults.items()
        )
        untuned = Choice.of(program, defaults)
        if can_run and is_late:
            built = tuner.workers.binaries
            can_run = all(x.spec.digest in built for x in self._plan(untuned).launches)
        if can_run and (both := self.times([self.chosen, untuned], _LAST_ROUNDS)):
            return both[0], both[1]
        return (self.times([self.chosen], _LAST_ROUNDS) or [[]])[0], ()

    def outputs(self) -> dict[str, Array]:
        """What the chosen version gives on the sample inputs."""
        plan = self._plan(self.chosen)
        if isinstance(outputs := self._ask("run_network", [plan], plan), Failure):
            raise Error(f"the tuned network cannot run on the cluster: {outputs.message}")
        return dict(outputs)

    def _ask(
        self,
        method: str,
        plans: Sequence[Plan],
        first: object,
        *rest: object,
        until: float = math.inf,
    ) -> Any:
        """Call a runner's method, with the binaries of the plans as its second argument."""
        workers, results = self._tuner.workers, list[Any]()
        specs = {launch.spec.digest: launch.spec for plan in plans for launch in plan.launches}
        if len(binaries := self._tuner.binaries_of(specs.values(), until=until)) < len(specs):
            return Failure("compile_error", "one of its kernels cannot be built")
        arguments = first, binaries, *rest
        seconds = 6 * workers.limits.run_timeout
        job = Job(method, arguments, seconds, results.append, self._loaded)
        workers.gpu_workers.submit(job, urgent=True)
        self._tuner.wait(lambda: results)
        return results[0]

    def _launched_calls(self) -> dict[int, Call]:
        calls = self._program.calls_with(taken_alternatives(self._program, self.chosen.candidates))
        return {number: calls[number] for number in self._running if number in calls}

    def _served_calls(self, task: Task) -> list[int]:
        """The numbers of the calls that the task's kernels serve now."""
        return [n for n, x in self._launched_calls().items() if x.definition == task.definition]

    def _contest(self, versions: Sequence[Choice]) -> None:
        """A quick heat for all, and then a long one for the best few against the incumbent."""
        if self._is_late:
            return
        if len(versions) > 3:
            heat = map(statistics.median, self.times(versions, 3, self._until) or ())
            versions = [
                v for _, v in sorted(zip(heat, versions, strict=False), key=lambda p: p[0])[:3]
            ]
        if versions and (final := self.times([self.chosen, *versions], 11, self._until)):
            held, *others = map(statistics.median, final)
            if min(others) < held * (1 - _LEAST_GAIN):
                winner = others.index(min(others))
                self.chosen, self.times_us = versions[winner], final[1 + winner]
            else:
                self.times_us = final[0]

    def _contest_alternatives(self) -> None:
        """Take alike alternatives together, or give them up, with each rank of finalists."""
        tuner = self._tuner
        tasks = {task.definition: task for task in tuner.tasks}
        finalists = cache(lambda definition: tuner.finalists(tasks[definition], _FINALISTS))
        for offer, alike in self._offers.items():
            if self._is_late or not tuner.scheduler.has_come_near(offer):
                continue
            changes = switched_calls(self._program, self.chosen, alike)
            ranked = {number: finalists(call.definition) for number, call in changes.items()}
            versions = []
            for rank in range(max(map(len, ranked.values())) if all(ranked.values()) else 0):
                new = {number: own[min(rank, len(own) - 1)] for number, own in ranked.items()}
                if (kernels := frozenset(x.spec.digest for x in new.values())) not in self._tried:
                    self._tried.add(kernels)
                    versions.append(self.chosen.with_candidates(new))
            self._contest(versions)

    def _contest_whole(self, with_tracks: bool) -> None:
        """Try each number of graph branches, with and without occupancy caps.

        Both can cost some of the overlap that PDL gives.
        """
        counts = range(MOST_TRACKS, 0, -1) if with_tracks else ()
        versions = [self.chosen._replace(tracks=tracks) for tracks in counts]
        distinct = {tuple(self._plan(version).slots): version for version in versions}
        distinct[tuple(self._plan(self.chosen).slots)] = self.chosen
        versions = list(distinct.values())
        if self._overlaps:
            versions += [
                v.with_flags(self._running, spaced=on) for v in versions for on in (True, False)
            ]
        self._contest([version for version in dict.fromkeys(versions) if version != self.chosen])

    def _with_kernels(
        self, task: Task, calls: Collection[int], challengers: Sequence[Candidate]
    ) -> list[Choice]:
        """What is chosen, with each challenger that may serve those calls."""
        known = self._tuner.database.verdicts(task.definition)
        return [
            self.chosen.with_candidates(dict.fromkeys(calls, new))
            for new in challengers
            if calls and known.get(new.spec.digest) == "ok" and self._tuner.allows(new)
        ]

    def _contest_sites(self, task: Task) -> None:
        """Calls of one task that have different neighbours may overlap them in different ways."""
        sites, space = self._sites(task), self._tuner.searches[task.key].space
        for site in sites if len(sites) > 1 else ():
            incumbent = self.chosen.candidates[site[0]]
            variants = list(map(space.candidate, incumbent.neighbours(_NEIGHBOURLY)))
            self._contest(self._with_kernels(task, site, variants))

    def _contest_occupancy_cap(self, task: Task) -> None:
        """Try a task's launches without occupancy caps.

        A kernel can wait beside the one ahead only if neither is capped, and both are small.
        """
        following = dict(itertools.pairwise(self._launched_calls()))
        finalists = self._tuner.finalists(task, _FINALISTS)
        for site in self._sites(task):
            own = frozenset(site)
            pairs = own | {following[n] for n in site if n in following}
            if not all(self.chosen.flags[n].spaced for n in site):
                versions = [self.chosen.with_flags(each, spaced=True) for each in {own, pairs}]
            else:
                versions = [self.chosen.with_flags(each, spaced=False) for each in {own, pairs}]
                others = self._with_kernels(task, site, finalists)
                versions += [version.with_flags(pairs, spaced=False) for version in others]
            self._contest(versions)

    def _sites(self, task: Task) -> list[list[int]]:
        """The calls that the task's kernels serve now, grouped by their neighbours."""
        calls, sites = self._launched_calls(), defaultdict(list)
        launched = list(calls)
        for n in self._served_calls(task):
            place = launched.index(n)
            around = launched[max(place - 1, 0) : place + 2]
            sites[tuple(calls[other].definition for other in around)].append(n)
        return list(sites.values())

    def _neighbours(self, task: Task, trials: float) -> list[Candidate]:
        """Schedules one knob away from the incumbent. Those never tried get their trial now."""
        tuner = self._tuner
        if task.key in tuner.unprepared or not (held := self._served_calls(task)):
            return []
        search, incumbent = tuner.searches[task.key], self.chosen.candidates[held[0]]
        near, first = incumbent.neighbours(), incumbent.neighbours(_NEIGHBOURLY)
        if not (candidates := list(map(search.space.candidate, near))):
            return []
        costs = tuner.model.costs([describe(candidate.nest) for candidate in candidates])
        order = sorted(range(len(near)), key=lambda n: (near[n] not in first, costs[n]))
        taken: list[Candidate] = []
        for candidate in (candidates[number] for number in order):
            if len(taken) == _NEIGHBOURS:
                break
            if candidate.spec.digest not in self._contested:
                taken.append(candidate)
                has_room = tuner.started < trials and tuner.run.elapsed < tuner.last_call
                if has_room and search.claim(candidate):
                    self._waiting[task.key] += 1
                    tuner.attempt(task, candidate, lambda: self._note_arrival(task))
        return taken

    def _note_arrival(self, task: Task) -> None:
        self._waiting[task.key] -= 1
