import threading

from keep_gpu.hold.events import Ended, EventBus, Remark
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.status import Cause, HoldStatus
from tests.support import until


def test_a_subscriber_that_hangs_or_raises_costs_the_others_nothing():
    bus, heard, late, go = EventBus(), [], [], threading.Event()
    bus.subscribe(lambda event, hold: (go.wait(), late.append(event)), timeout=60)
    bus.subscribe(lambda event, hold: (heard.append(event), 1 / len(heard[1:])))
    events = [Remark("one"), Remark("two"), Ended(Ending(Cause.STOPPED, "stopped"))]
    for event in events:
        bus.publish(event, HoldStatus())
    until(lambda: heard == events)
    assert late == []
    go.set()
    bus.join()
    assert late == events
