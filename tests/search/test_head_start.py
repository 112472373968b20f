import os
import signal
import threading
from contextlib import contextmanager

import pytest

from ansorlite.measure.cluster import is_connected, ray_session
from ansorlite.search import head_start as module
from ansorlite.search import signals
from ansorlite.search.head_start import head_start


@contextmanager
def noting(events, has_entered):
    events.append("enter")
    has_entered.set()
    try:
        yield threading.current_thread()
    finally:
        events.append("exit")


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("is_used", [False, True])
def test_it_is_entered_at_most_once_and_always_left(is_early, is_used, monkeypatch):
    monkeypatch.setattr(module, "_DELAY_SECONDS", 0 if is_early else 60)
    events, has_entered = [], threading.Event()
    with head_start(noting(events, has_entered)) as context:
        assert not is_early or has_entered.wait(60)
        if is_used:
            with context as thread:
                assert (thread is not threading.current_thread()) == is_early
                assert events == ["enter"] and thread.is_alive()
            assert events == ["enter", "exit"]
    assert events == ["enter", "exit"] * (is_early or is_used)


def test_ray_that_a_thread_started_works_and_leaves_sigterm_to_us(monkeypatch):
    monkeypatch.setattr(module, "_DELAY_SECONDS", 0)
    has_begun = threading.Event()

    @contextmanager
    def session():
        has_begun.set()
        with ray_session() as ray:
            yield ray

    with pytest.raises(KeyboardInterrupt), signals.stoppable(), head_start(session()) as context:
        assert has_begun.wait(60)
        with context as ray:
            assert ray.get(ray.remote(lambda: 7).remote()) == 7
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait(60)
    assert not is_connected()


def test_starting_ray_never_forks_this_process():
    """A fork shuts OpenBLAS's threads down, under any other thread that is using them."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    with ray_session() as ray:
        assert ray.is_initialized() and not forks
