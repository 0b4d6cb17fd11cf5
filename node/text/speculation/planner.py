"""The scheduler's side of speculation: puts proposals into a step's decode rows, and takes back those rejected."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from adapter.results import Token
from node.text.speculation.policy import DepthPolicy, Outcome
from node.text.speculation.verify_cost import Shape
from node.text.step import Proposal, Row, RowResult, TextStep
from node.text.task import TextTask

LOGIT_ROWS = 64  # a rank has memory for the logits of this many tokens, or of one for each slot if that is more


class Planner:
    def __init__(self, policy: DepthPolicy, tasks: Mapping[str, TextTask], slots: int, step_tokens: int) -> None:
        """`tasks` is the scheduler's own table."""
        self._policy, self._tasks = policy, tasks
        self._logit_rows, self._step_tokens = max(slots, LOGIT_ROWS), step_tokens
        self._holding = False

    def holds_back(self, in_flight: Sequence[TextStep]) -> bool:
        """Whether the next step must wait for these to end, in place of overlapping them."""
        if not in_flight:
            return False
        step, policy = in_flight[-1], self._policy
        # A row's next position depends on how many of its proposals are accepted, so it can't be scheduled yet. And a
        # proposer's model would queue on the device behind the next step.
        self._holding = any(row.proposed or (row.depth and policy.runs_model) for row in step.rows)
        if not self._holding and any(row.depth for row in step.rows):
            # The proposals at hand are a token behind, but they show whether the next ones are worth waiting for.
            tasks = [self._tasks[row.task] for row in self._decode_rows(step)]
            proposals = [task.proposal for task in tasks if task.proposal and not task.ended]
            self._holding = any(policy.choose(proposals, len(tasks), self._room(step), entries=1 if step.held else 2))
        return self._holding

    def plan(self, step: TextStep, *, overlaps: bool) -> None:
        """Speculation comes last, and takes only the tokens and pages that the step has left over."""
        step.held, self._holding = self._holding and not overlaps, False
        rows = self._decode_rows(step)
        if not rows or not step.rows[-1].last or (room := self._room(step)) <= 0:
            return  # if the last row is an unfinished prompt, it has used up the step's budget of time
        live = [(row, task) for row in rows if not (task := self._tasks[row.task]).ended]
        offers = [] if overlaps else [(row, task, task.proposal) for row, task in live if task.proposal]
        counts = self._policy.choose([proposal for _, _, proposal in offers], len(rows), room) if offers else []
        for (row, task, proposal), count in zip(offers, counts, strict=True):
            self._extend(row, task, proposal.tokens[: min(count, task.max_kv_tokens - task.num_scheduled)])
        if depth := min(self._policy.depth(len(rows)), room):
            step.cutoff = self._policy.cutoff(len(rows))
            for row, task in live:
                self._ask(row, task, depth)

    def _decode_rows(self, step: TextStep) -> list[Row]:
        return [row for row in step.rows if row.start >= self._tasks[row.task].prefill_length and row.count]

    def _room(self, step: TextStep) -> int:
        return min(self._step_tokens - sum(row.count for row in step.rows), self._logit_rows - len(step.rows))

    def _extend(self, row: Row, task: TextTask, tokens: list[int]) -> None:
        start = task.num_scheduled
        while tokens and (states := task.cache.branch(start, start + len(tokens))) is None:
            tokens.pop()
        if tokens and states is not None:
            row.tokens, row.states, row.proposed = row.tokens + tokens, row.states + states, len(tokens)
            task.num_scheduled += len(tokens)

    def _ask(self, row: Row, task: TextTask, depth: int) -> None:
        end = task.num_scheduled
        depth = max(min(depth, task.max_kv_tokens - (end - row.proposed) - 1), 0)
        if self._policy.runs_model:  # it writes its own keys and values for what it proposes
            depth = min(depth, task.max_kv_tokens - end)
            if not task.cache.reach(end + depth):
                return
        row.depth = depth

    def settle(self, row: Row, task: TextTask, result: RowResult) -> None:
        """Takes back the row's rejected tokens, and keeps the proposal for the task's next row."""
        if row.proposed:
            task.num_scheduled -= row.proposed - len(result.accepted)
            task.cache.settle(task.num_scheduled)
        if task.proposal:
            picks = [token.id for token in (*result.accepted, result.value) if isinstance(token, Token)]
            self._policy.chances.observe(task.proposal, picks)
        task.proposal = result.proposal and _before_stop(result.proposal, task.work.stop_tokens)

    def observe(
        self, step: TextStep, results: Sequence[RowResult], seconds: float, prompt_token_seconds: float
    ) -> float:
        """Gives the seconds that the step would have taken without speculation."""
        rows, verified = len(self._decode_rows(step)), sum(row.proposed for row in step.rows)
        proposing = sum(result.propose_seconds for result in results)
        outcome = Outcome(
            Shape(rows, verified, step.held or verified > 0),
            accepted=sum(len(result.accepted) for result in results),
            proposed=sum(len(result.proposal.tokens) for result in results if result.proposal),
            propose_seconds=proposing,
            seconds=max(seconds - proposing, seconds / 8) if rows == len(step.rows) else None,
        )
        return max(seconds - self._policy.observe(outcome, prompt_token_seconds), seconds / 8)


def _before_stop(proposal: Proposal, stop_tokens: Sequence[int]) -> Proposal | None:
    """A stop token is never fed to the model, since nothing is sampled after it."""
    tokens = list(takewhile(lambda token: token not in stop_tokens, proposal.tokens))
    return Proposal(tokens, proposal.confidences[: len(tokens)]) if tokens else None
