from array import array

import pytest

from baton.bench.calls import Limits, Outcome, TextCall
from baton.bench.results import Results, Run, summarize


def streamed(*times, **fields):
    fields = {"end": times[-1]} | fields
    return Outcome(TextCall(" a" * 100, len(times)), start=0, times=array("d", times), **fields)


def test_failed_request_takes_time_and_adds_to_no_rate():
    run = summarize([streamed(1, 2), streamed(1, 9, end=None, error="cut")], now=10, limits=Limits(5, 5))
    assert (run.succeeded, run.failures) == (1, {"cut": 1})
    rates = {"tokens_per_s": 0.2, "requests_per_s": 0.1, "goodput_per_s": 0.1, "within_limits_percent": 50}
    assert rates.items() <= run.figures.items()


def test_one_long_gap_or_a_late_first_token_misses_the_limits():
    outcomes = [streamed(2, 3, 4), streamed(2.5, 3, 4), streamed(0.1, 0.2, 0.3, 0.4, 1.5)]
    assert [Limits(first_token=2, gap=1).missed(each, now=9) for each in outcomes] == [False, True, True]


def test_request_with_no_token_yet_misses_once_its_limit_has_passed():
    waiting = Outcome(TextCall(" a", 1), start=0)
    assert [Limits(first_token=2).missed(waiting, now) for now in (1, 3)] == [False, True]


def test_percentiles_are_over_all_requests():
    figures = summarize([streamed(second, second + 0.5) for second in range(200)], now=200).figures
    assert [figures[f"first_token_p{percent}_ms"] for percent in (50, 90, 99)] == [100_000, 180_000, 198_000]
    assert figures["gap_p99_ms"] == 500


@pytest.mark.parametrize(("counted", "noted"), [(101, False), (480, True)])
def test_prompts_of_another_length_than_meant_are_noted(counted, noted):
    assert bool(summarize([streamed(1, prompt_tokens=counted)], now=1).notes) == noted


def test_ratio_is_the_first_servers_median_over_anothers():
    results = Results(started="", settings={}, urls={"a": "", "b": "", "dead": ""})
    for server, values in {"b": (1, 2, 90), "dead": (0, 0, 0), "a": (6, 100, 5)}.items():
        for value in values:
            results.add("chat", server, Run(figures={"speed": value}))
    assert results.medians["chat"]["speed"] == {"a": 6, "b": 2, "dead": 0}
    assert results.ratios["chat"]["speed"] == {"b": 3}
