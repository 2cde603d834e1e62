import threading

from keep_gpu.hold.events import Event, EventBus, remark
from keep_gpu.status import HoldStatus
from tests.support import until


def test_a_subscriber_that_hangs_or_raises_costs_the_others_nothing():
    bus, heard, late, go = EventBus(), [], [], threading.Event()
    bus.subscribe(lambda event, hold: (go.wait(), late.append(event)), timeout=60)
    bus.subscribe(lambda event, hold: (heard.append(event), 1 / len(heard[1:])))
    events = [remark("one"), remark("two"), Event("ended", "stopped")]
    for event in events:
        bus.publish(event, HoldStatus())
    until(lambda: heard == events)
    assert late == []
    go.set()
    bus.join()
    assert late == events
