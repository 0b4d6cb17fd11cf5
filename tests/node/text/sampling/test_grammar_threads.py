"""A grammar's work runs beside the steps, once, and only for tasks that still want it."""

import threading

import pytest
from llguidance import LLMatcher

from adapter.work import Sampling, TextWork
from node.text.sampling import grammar_threads, step_sampler
from node.text.sampling.grammar import Grammar
from node.text.step import Row, TextStep
from router.generate.constraint import Constraint
from router.generate.grammar_check import GrammarCheck
from router.generate.lark import Lark
from tests.node.text.loop import ids, serve


def matching(runner, pattern, seed=1):
    sampling = Sampling(1.0, seed=seed, grammar=LLMatcher.grammar_from_regex(pattern))
    return TextWork([5, 6], 12, stop_tokens=runner.card.stop_tokens, sampling=sampling)


def test_a_step_goes_on_without_a_late_mask_and_no_token_changes(plain, monkeypatch):
    works = matching(plain, "[a-z]{20}"), TextWork([7], 30)
    expected, allowed, launch = ids(serve(plain, *works)), Grammar.allowed, plain.launch
    steps, released = [], threading.Event()

    def counted(step):
        steps.append(step)
        if len(steps) == 30:
            released.set()
        return launch(step)

    monkeypatch.setattr(step_sampler, "MASK_WAIT_SECONDS", 0)
    monkeypatch.setattr(Grammar, "allowed", lambda *args: released.wait(60) and allowed(*args))
    monkeypatch.setattr(plain, "launch", counted)
    assert ids(serve(plain, *works)) == expected
    assert [[row.task for row in step.rows] for step in steps[1:29]] == [["1"]] * 28


def test_a_pipeline_samples_a_late_row_only_once_its_step_is_back(plain, monkeypatch):
    """So an error there can't end the step while later stages still write its pages."""
    events = []

    def start(*call):
        hidden = plain.model.forward(*call)
        return lambda: events.append("back") or hidden

    monkeypatch.setattr(plain, "_stages", 2)
    monkeypatch.setattr(plain.model, "start", start, raising=False)
    monkeypatch.setattr(plain._sampler, "take_late", lambda row, result: None)
    monkeypatch.setattr(plain, "_sample_late", lambda late: events.append("late") or list)
    work = TextWork([5, 6], 1)
    rows = [Row("fed", work, [5, 6], 0, [[0]], last=True), Row("late", work, [], 2, [], last=True, samples_only=True)]
    plain.run(TextStep(rows))
    plain.release("fed")
    assert events == ["back", "late"]


def test_a_grammar_is_compiled_once_for_all_choices_and_not_for_a_task_that_has_left(plain, monkeypatch):
    compiled, compile_grammar, released = [], grammar_threads.compile_grammar, threading.Event()

    def held(tokenizer, source):
        compiled.append(source)
        assert released.wait(60)
        return compile_grammar(tokenizer, source)

    monkeypatch.setattr(grammar_threads, "compile_grammar", held)
    futures = [plain.prepare(f"choice-{seed}", matching(plain, "[0-9]{30}", seed)) for seed in range(4)]
    plain.release("choice-3")
    released.set()
    assert all(future.result(60) for future in futures[:3]) and futures[3].cancelled() and len(compiled) == 1
    for seed in range(3):
        plain.release(f"choice-{seed}")


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("", regex="a{1000000}"),
        Constraint("", {"properties": {f"p{n}": {"const": 1} for n in range(500)}, "additionalProperties": False}),
    ],
    ids=["a long repeat", "500 optional properties"],
)
def test_a_large_grammar_is_followed_to_the_last_token(plain, constraint):
    bias = {ord(","): 20.0} | dict.fromkeys(plain.card.stop_tokens, -20.0)
    lark = Lark("", {})
    sampling = Sampling(logit_bias=bias, grammar=lark.source(constraint.expression(lark, GrammarCheck())))
    (output,) = ids(serve(plain, TextWork([5], 40, stop_tokens=plain.card.stop_tokens, sampling=sampling)))
    assert len(output) == 40 or output[-1] in plain.card.stop_tokens
