from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Histogram

from metrics.buckets import SECONDS
from metrics.exposition import render
from metrics.tally import Counts, Spreads
from router.request import Outcome

labels = st.sampled_from(["smol", 'a"b\n', Outcome.STOP])
seconds = st.floats(0, 1000) | st.sampled_from(SECONDS)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(labels, st.integers(0, 10**6), seconds)))
def test_tallies_read_as_the_librarys_own_metrics_do(events):
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    counters = Counts("things", "Text", ["model"], ours), Counter("things", "Text", ["model"], registry=theirs)
    histograms = (
        Spreads("wait_seconds", "Text", ["model"], ours),
        Histogram("wait_seconds", "Text", ["model"], buckets=SECONDS, registry=theirs),
    )
    for label, amount, wait in events:
        for counter, histogram in zip(counters, histograms, strict=True):
            counter.labels(label).inc(amount)
            histogram.labels(label).observe(wait)
    assert sorted(render(ours).splitlines()) == sorted(render(theirs).splitlines())
