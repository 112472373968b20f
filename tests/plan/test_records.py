import itertools
import json
from dataclasses import replace

import pytest

import ansorlite as al
from ansorlite.plan.launching import PLAIN
from ansorlite.plan.log import Log
from ansorlite.plan.records import NetworkRecord, Record
from ansorlite.plan.schedule import Schedule

DEFINITION = al.tasks.matmul(8, 8, 8).definition
SCHEDULE = Schedule.of("contract", {"warps": 4, "swap": True, "overlap": "late"})
RECORDS = [
    Record(DEFINITION, SCHEDULE, "a card", "triton-3", "k1", "ok", (3.0, 1.0, 2.0)),
    Record(DEFINITION, SCHEDULE, "a card", "triton-3", "k2", "wrong", message="2 of 64 elements"),
]


@pytest.fixture
def path(tmp_path):
    log = Log(tmp_path / "log.jsonl")
    for record in RECORDS:
        log.append(record)
    return log.path


def test_records_come_back_as_they_were_written(path):
    network = NetworkRecord("digest", "a card", "triton-3", (SCHEDULE,), ("k1",), (9.5,), (PLAIN,))
    before = path.read_text()
    Log(path).append(network)
    assert path.read_text().startswith(before)
    assert [json.loads(line)["ansorlite"] for line in path.read_text().splitlines()] == [1, 1, 1]
    log = Log(path)
    assert (log.trials[DEFINITION.key], log.networks["digest"]) == (RECORDS, [network])
    assert [record.latency_us for record in log.trials[DEFINITION.key]] == [2.0, None]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"),
        lambda text: "\n" + text.replace("\n", "\n  \n"),
        lambda text: text.rstrip(),
        lambda text: "".join(
            json.dumps(json.loads(x), sort_keys=True) + "\n" for x in text.splitlines()
        ),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(path, saved):
    path.write_bytes(saved(path.read_text()).encode())
    Log(path).append(RECORDS[0])
    assert Log(path).trials[DEFINITION.key] == [*RECORDS, RECORDS[0]]


def test_a_run_decodes_only_its_own_tasks_and_still_reports_a_torn_line(path):
    other = replace(RECORDS[0], definition=al.tasks.softmax(4, 4).definition)
    path.write_text(path.read_text()[:-40])
    with pytest.warns(UserWarning, match="line 2 of"):
        Log(path).append(other)
    with pytest.warns(UserWarning, match="line 2 of"):
        assert Log(path, tasks={other.definition.key}).trials == {other.definition.key: [other]}


def test_of_other_tasks_only_the_fastest_of_the_latest_few_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("ansorlite.plan.log._OTHER_TASKS", 2)
    log = Log(tmp_path / "log.jsonl")
    others = [al.tasks.softmax(4, 4 + n).definition for n in range(5)]
    for definition, time in itertools.product(others, (11.0, 9.5, 10.0)):
        log.append(replace(RECORDS[0], definition=definition, times_us=(time,)))
    fastest = Log(log.path, tasks={DEFINITION.key}).fastest
    assert [fastest[definition.key].latency_us for definition in others[3:]] == [9.5, 9.5]
    assert not any(definition.key in fastest for definition in others[1:3])


def test_a_torn_line_is_reported_and_costs_no_other_record(path):
    path.write_text(path.read_text()[:-40])
    with pytest.warns(UserWarning, match="line 2 of"):
        Log(path).append(RECORDS[1])
    with pytest.warns(UserWarning, match="line 2 of"):
        assert Log(path).trials[DEFINITION.key] == RECORDS


@pytest.mark.parametrize("times", ["[]", "[-1]", "[NaN]", '"fast"'])
def test_a_record_with_impossible_times_is_skipped(path, times):
    path.write_text(path.read_text().replace("[3.0,1.0,2.0]", times))
    with pytest.warns(UserWarning, match="line 1 of"):
        assert Log(path).trials[DEFINITION.key] == RECORDS[1:]


@pytest.mark.parametrize(
    ("text", "message"),
    [("my notes\n", "is not a tuning log"), ('{"ansorlite":2}\n', "has format 2")],
)
def test_a_file_that_is_not_ours_to_read_is_refused_and_left_alone(tmp_path, text, message):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(al.Error, match=message):
        al.auto_schedule(al.tasks.matmul(8, 8, 8), log=path, device="cpu")
    assert path.read_text() == text


def test_compiling_with_a_log_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(al.Error, match="cannot read the log"):
        al.compile("tiny", log=tmp_path / "misspelt.jsonl")
