"""Whom a thread, a pool's job or a child process acts for."""

import multiprocessing
import queue
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

import reachgate
from apps import mail
from gateway import OBSERVE, TEAM, TOKEN

send_mail = reachgate.tool(mail.send_mail)


def write(to="a@shop.example"):
    """The app may have the writer send mail, and the researcher may not."""
    try:
        with reachgate.agent("writer", f"Mail {to}."):
            return send_mail(to)
    except reachgate.ReachgateError as error:
        return f"{type(error).__name__}: {error}"


def start_thread(work):
    result = Future()
    threading.Thread(target=lambda: result.set_result(work()), daemon=True).start()
    return result


@pytest.fixture(params=["thread", "executor", "pool", "callback"])
def elsewhere(request):
    """Runs a function in another thread. A pool has one worker for all jobs."""

    def in_callback(work):
        result, may_end = Future(), threading.Event()
        executor.submit(may_end.wait).add_done_callback(lambda _: result.set_result(work()))
        may_end.set()
        return result.result()

    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        yield {
            "thread": lambda work: start_thread(work).result(),
            "executor": lambda work: executor.submit(work).result(),
            "pool": pool.apply,
            "callback": in_callback,
        }[request.param]


def test_an_agent_in_a_thread_stays_in_its_chain_and_a_later_job_does_not(serve, sent, elsewhere):
    gateway = serve(TEAM)
    with reachgate.agent("supervisor"), reachgate.agent("researcher"):
        assert "NOT_ALLOWED" in elsewhere(write)
    assert sent() == []
    assert "Sent" in elsewhere(write)
    assert gateway.paths(2, "functions/send_mail") == ["writer>functions/send_mail"]


def test_a_thread_stays_in_a_read_only_task(serve, sent, elsewhere):
    serve(TEAM)
    with reachgate.task(read_only=True):
        assert "NOT_ALLOWED" in elsewhere(write)
    assert sent() == []


def test_a_thread_that_outlives_its_function_or_task_makes_no_call(serve, sent):
    serve(OBSERVE)
    may_go = threading.Event()

    def start():
        return start_thread(lambda: may_go.wait() and write())

    with reachgate.task("ann"):
        after_task = start()
    with reachgate.agent("supervisor"):
        after_function = reachgate.tool(start)()
        may_go.set()
        assert "outlived" in after_function.result() and "outlived" in after_task.result()
    assert sent() == []


def test_a_worker_does_not_act_for_its_first_user_in_the_job_of_another(serve, sent):
    serve(OBSERVE)
    jobs, results = queue.Queue(), queue.Queue()
    with reachgate.agent("supervisor", "Ann's request."):
        start_thread(lambda: [results.put(write(jobs.get())) for _ in range(2)])
        jobs.put("ann@shop.example")
        assert "Sent" in results.get()
        with reachgate.task("bob"):
            jobs.put("bob@shop.example")
        assert "SetupError" in results.get()
    assert sent() == ["ann@shop.example"]


def test_a_process_pools_job_starts_no_chain_for_an_agent(serve, sent):
    serve(OBSERVE)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with reachgate.agent("researcher"):
            assert "SetupError" in pool.submit(write).result()
        assert sent() == []
        assert "Sent" in pool.submit(write).result()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_starts_no_chain_for_an_agent(serve, sent, method, monkeypatch):
    monkeypatch.setenv("REACHGATE_URL", serve(OBSERVE).url)
    monkeypatch.setenv("REACHGATE_AGENT_TOKEN", TOKEN)
    child = multiprocessing.get_context(method).Process(target=write)
    with reachgate.agent("researcher"):
        child.start()
        child.join()
    assert (child.exitcode, sent()) == (0, [])
