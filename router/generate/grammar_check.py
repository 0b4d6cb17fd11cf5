"""Tries each grammar in another process before any rank sees it.

llguidance recurses over a schema, so a long chain of $refs or very many optional properties overflow its stack and
kill the process. A thread could neither survive that, nor be stopped when a grammar takes too long.
"""

import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from router import limits
from router.errors import invalid

_PROGRAM = Path(__file__).with_name("grammar_process.py")
_LARK_CONTEXT = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)  # quotes our rules, not the client's


class GrammarCheck:
    """Keeps one checker process for each concurrent caller. A checker exits by itself when the router does."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def __call__(self, grammar: str, param: str) -> None:
        if len(grammar) > limits.GRAMMAR_BYTES:
            raise invalid(param, f"makes a grammar of {len(grammar)} bytes, and the limit is {limits.GRAMMAR_BYTES}.")
        process = self._take()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(grammar).encode() + b"\n")
            process.stdin.flush()
        verdict = process.stdout.readline()
        if not verdict:
            _end(process)
            budget = f"{limits.GRAMMAR_SECONDS} s and {limits.GRAMMAR_MEMORY // limits.MIB} MiB"
            raise invalid(param, f"is too large or too deep to compile within {budget}. Simplify it.")
        self._idle.append(process)
        if error := json.loads(verdict):
            raise invalid(param, f"can't be enforced: {_LARK_CONTEXT.sub('', error).strip()}")

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        command = [sys.executable, "-P", str(_PROGRAM), str(limits.GRAMMAR_SECONDS), str(limits.GRAMMAR_MEMORY)]
        # A panic's message may quote the schema, which must stay out of the log.
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
