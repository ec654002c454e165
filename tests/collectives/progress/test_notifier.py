"""The notifier, on which waiting threads sleep."""

import threading
import time

import pytest

from collectives.progress.channels import Notifier


@pytest.mark.deadline(30)
def test_a_sleep_ends_however_short_its_time():
    notifier = Notifier()
    for _ in range(3000):
        notifier.wait(notifier.count, 1e-6)
    assert not notifier._sleepers


def test_a_notification_ends_a_sleep():
    notifier, began = Notifier(), time.monotonic()
    threading.Timer(0.01, notifier.notify).start()
    notifier.wait(0, 60)
    assert notifier.count == 1 and time.monotonic() - began < 30
