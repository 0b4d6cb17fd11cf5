"""A program that compiles grammars: one on each line of input, its error or "" on each line of output, all as JSON."""

import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_STACK_BYTES = 4 * 2**20  # half of a thread's usual stack, so that what fits here fits on a rank


def serve(seconds: int) -> None:
    tokenizer = LLTokenizer("byte")  # a model's own vocabulary is not needed to find mistakes
    for line in sys.stdin:
        signal.alarm(seconds)  # SIGALRM has no handler, so a timeout kills the process
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=LLParserLimits(verbose_errors=False))
        signal.alarm(0)
        print(json.dumps(matcher.get_error()[:500]), flush=True)


if __name__ == "__main__":
    seconds, memory = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=serve, args=(seconds,)).start()
