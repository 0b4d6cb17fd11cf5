from node.image.batch_limit import paying_rows


def test_a_model_bound_by_arithmetic_is_not_batched():
    assert paying_rows(lambda rows: 0.001 + 0.1 * rows, most=64) == 1


def test_the_batch_grows_until_the_fixed_cost_is_a_twentieth():
    assert paying_rows(lambda rows: 0.0051 + 0.01 * rows, most=64) == 10


def test_a_device_that_idles_takes_every_row():
    assert paying_rows(lambda rows: 0.02, most=64) >= 64


def test_a_slow_model_is_timed_once():
    trials = []
    assert paying_rows(lambda rows: trials.append(rows) or 30.0 * rows, most=64) == 1
    assert trials == [1]
