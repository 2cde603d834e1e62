import threading

import pytest

from keep_gpu.system.threads import Mailbox


@pytest.mark.parametrize("timeout", [-1, 0, 1e-9, 1e-6, 1e-5])
def test_a_timeout_that_runs_out_at_any_moment_ends_the_wait(timeout):
    mailbox = Mailbox()
    for number in range(2000):
        mailbox.put(number)
        assert mailbox.get(timeout) == number
        assert mailbox.get(timeout) is None


def test_every_writers_items_arrive_in_order():
    mailbox = Mailbox()

    def write(name):
        for number in range(5000):
            mailbox.put((name, number))

    for name in "abc":
        threading.Thread(target=write, args=(name,)).start()
    items = [mailbox.get() for _ in range(15000)]
    for name in "abc":
        assert [number for writer, number in items if writer == name] == list(range(5000))
