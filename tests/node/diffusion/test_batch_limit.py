from node.diffusion.batch_limit import worthwhile_rows


def test_a_model_bound_by_arithmetic_is_not_batched():
    assert worthwhile_rows(lambda rows: 0.001 + 0.4 * rows, most=64) == 1


def test_the_batch_grows_until_the_fixed_cost_is_a_twentieth():
    assert worthwhile_rows(lambda rows: 0.051 + 0.1 * rows, most=64) == 10


def test_a_device_that_idles_takes_every_row():
    assert worthwhile_rows(lambda rows: 0.02, most=64) >= 64


def test_a_slow_model_is_timed_once():
    trials = []
    assert worthwhile_rows(lambda rows: trials.append(rows) or 30.0 * rows, most=64) == 4
    assert trials == [1]


def test_a_short_step_is_allowed_even_if_no_gain_was_seen():
    assert worthwhile_rows(lambda rows: rows / 64, most=64) == 32
