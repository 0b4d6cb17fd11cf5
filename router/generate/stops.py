"""Finds stop strings in a stream of text, in time linear in the text (Aho-Corasick)."""

from collections import deque
from collections.abc import Iterable


class StopStrings:
    """The automaton, shared by a request's choices. A state stands for a prefix of some stop string."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.edges: list[dict[str, int]] = [{}]
        self.depth = [0]
        self.match = [0]  # the length of the longest stop string that ends here
        for string in strings:
            state = 0
            for letter in string:
                if letter not in self.edges[state]:
                    self.edges[state][letter] = len(self.edges)
                    self.edges.append({})
                    self.depth.append(self.depth[state] + 1)
                    self.match.append(0)
                state = self.edges[state][letter]
            self.match[state] = len(string)

        self.fallback = [0] * len(self.edges)  # the longest proper suffix that is a state too
        waiting = deque(self.edges[0].values())
        while waiting:
            state = waiting.popleft()
            for letter, child in self.edges[state].items():
                suffix = self.fallback[state]
                while suffix and letter not in self.edges[suffix]:
                    suffix = self.fallback[suffix]
                self.fallback[child] = self.edges[suffix].get(letter, 0)
                self.match[child] = self.match[child] or self.match[self.fallback[child]]
                waiting.append(child)


class StopScanner:
    """Passes text on, but holds back a suffix that may be the start of a stop string."""

    def __init__(self, strings: StopStrings, *, keep: bool = False) -> None:
        self._strings = strings
        self._keep = keep  # pass the stop string on too
        self._state = 0
        self.held = ""
        self.found: str | None = None

    def push(self, text: str, armed: bool = True) -> str:
        strings, state = self._strings, self._state
        edges, match = strings.edges, strings.match
        whole = self.held + text
        for end, letter in enumerate(text, len(self.held) + 1):
            while state and letter not in edges[state]:
                state = strings.fallback[state]
            state = edges[state].get(letter, 0)
            if match[state] and armed:
                start = end - match[state]
                self.found, self.held = whole[start:end], ""
                return whole[: end if self._keep else start]
        self._state = state
        safe = len(whole) - strings.depth[state]
        self.held = whole[safe:]
        return whole[:safe]
