"""Splits an assistant's output into reasoning, text and tool calls, as it arrives.

The result does not depend on where the text was cut, so a stream and a whole reply agree. The exception is a call
whose arguments are broken: a whole reply keeps it as text, but a stream has sent its start by then.
"""

import re
from collections.abc import Callable

from router.generate.calling import Calling
from router.generate.events import CallArguments, CallStart, Part, Reasoning, Text
from router.generate.formats.format import NAME, JsonCall, ReasoningFormat, Thinking, words
from router.generate.formats.history import short_id
from router.generate.parsing.calls import Call, read_call
from router.generate.parsing.scanner import BRACE, Reader, Scanner, Tag, Write, drop, tags

_STRAY_BRACES = re.compile(r"[\s}]*")


class _Prose:
    """Passes text on, without the whitespace on either side of a tag."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._blanks: list[str] = []  # held back until it is known what follows them
        self._after_tag = False

    def write(self, text: str) -> None:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        if stripped := text.rstrip():
            self._write("".join(self._blanks) + stripped)
            self._blanks = []
        self._blanks.append(text[len(stripped) :])

    def write_now(self, text: str) -> None:
        self.write(text)
        self._write("".join(self._blanks))
        self._blanks = []

    def pass_tag(self) -> None:
        self._blanks, self._after_tag = [], True


class OutputParser:
    def __init__(
        self, reasoning: ReasoningFormat | None, thinking: Thinking, calling: Calling | None, seed: str, *, whole: bool
    ) -> None:
        """Calls' ids follow from `seed`. With `whole`, a call is held back until it is known to be sound."""
        self._reasoning, self._calling, self._seed, self._whole = reasoning, calling, seed, whole
        self._openings: tuple[str, ...] = ()  # what the first call of a group starts with
        self._sequels: tuple[str, ...] = ()  # and each other one
        if calling:
            form = calling.format
            brace = BRACE * form.writes_json
            variants = () if calling.is_constrained else form.variants  # a grammar would not see these as calls
            openings = (form.prefix + form.start + form.head, form.start + form.head, *variants)
            self._openings = tuple(opening + brace for opening in openings)
            leads = (form.separator + form.prefix, form.separator, form.prefix, "")
            self._sequels = tuple(dict.fromkeys(lead + form.head + brace for lead in leads))
        self._anywhere = () if calling and calling.format.bare else self._openings
        self._scanner, self._parts, self._count = Scanner(), list[Part](), 0
        self._thought, self._text = _Prose(self._writer(Reasoning)), _Prose(self._writer(Text))
        self._reader = self._read(thinking)

    def push(self, text: str, *, last: bool = False) -> list[Part]:
        self._scanner.feed(text, last=last)
        next(self._reader, None)
        parts, self._parts = self._parts, []
        return parts

    def _writer(self, kind: Callable[[str], Text | Reasoning | CallArguments]) -> Write:
        def write(text: str) -> None:
            if text:
                self._parts.append(kind(text))

        return write

    def _read(self, thinking: Thinking) -> Reader[None]:
        if self._reasoning and thinking is Thinking.MAYBE:
            yield from self._scanner.blanks(self._text.write)
            if (yield from self._scanner.take(tags(self._reasoning.start))):
                thinking = Thinking.OPEN
        if thinking is Thinking.OPEN:
            self._thought.pass_tag()
        if self._reasoning and thinking in (Thinking.OPEN, Thinking.CONTINUED):
            yield from self._read_reasoning(self._reasoning.end)
        yield from self._read_answer()

    def _read_reasoning(self, end: str) -> Reader[None]:
        scanner, wanted = self._scanner, tags(end, *self._anywhere)
        while (tag := (yield from scanner.until(wanted, self._thought.write))) and tag.pattern != end:
            # Calls that end the output count, though the reasoning is still open. Any others were only drafts.
            drafts: list[Call] = []
            scanner.record()
            sound = yield from self._read_drafts(tag, drafts)
            ended, text = not (yield from scanner.blanks()), scanner.recording()
            if closed := tags(end).whole.search(text):  # an unfinished draft ran past the end of the reasoning
                self._thought.write(text[: closed.start()])
                scanner.put_back(text[closed.start() :])
            elif sound and ended:
                for call in drafts:
                    self._send(call)
            else:
                self._thought.write(text)
        scanner.skip(tag.length if tag else 0)
        self._text.pass_tag()

    def _read_drafts(self, opening: Tag, drafts: list[Call]) -> Reader[bool]:
        tag: Tag | None = opening
        while tag:
            drafts.append(call := Call())
            yield from self._read_body(tag, call)
            if not call.is_sound():
                return False
            tag = yield from self._next_call()
        return True

    def _read_answer(self) -> Reader[None]:
        scanner, reasoning = self._scanner, self._reasoning
        if self._openings and not self._anywhere:
            yield from scanner.blanks(self._text.write)
            yield from self._read_calls((yield from scanner.look(tags(*self._openings))))
        # A format of channels may go back to its reasoning.
        reopenings = (reasoning.start,) if reasoning and reasoning.answer_start else ()
        patterns = (*self._anywhere, *reopenings, *(reasoning.answer_tags if reasoning else ()))
        write = self._text.write if self._anywhere else self._text.write_now
        while tag := (yield from scanner.until(tags(*patterns), write)):
            if tag.pattern in self._anywhere:
                yield from self._read_calls(tag)
                continue
            scanner.skip(tag.length)
            if reasoning and tag.pattern in reopenings:
                yield from self._read_reasoning(reasoning.end)
        if not self._count:
            self._text.write_now("")

    def _read_calls(self, tag: Tag | None) -> Reader[None]:
        while tag:
            call = Call() if self._whole else Call(self._begin, self._write_arguments)
            self._scanner.record()
            yield from self._read_body(tag, call)
            text = self._scanner.recording()
            if not (call.is_sound() if self._whole else call.name):
                self._text.write(text)
                return
            if self._whole:
                self._send(call)
            self._text.pass_tag()
            tag = yield from self._next_call()

    def _read_body(self, head: Tag, call: Call) -> Reader[None]:
        assert self._calling
        self._scanner.skip(head.length)
        return read_call(self._scanner, self._calling, head.slots.get(NAME, ""), call)

    def _next_call(self) -> Reader[Tag | None]:
        """Skips what closes a call. Gives the next one's head, or skips what closes them all."""
        assert self._calling
        form, scanner = self._calling.format, self._scanner
        if isinstance(form.body, JsonCall):
            yield from scanner.run(_STRAY_BRACES, drop)
        yield from self._skip_words(form.tail)
        yield from scanner.blanks()
        if not (head := (yield from scanner.look(tags(*self._sequels)))):
            if form.bare:  # Llama at times writes a separator after its last call too
                yield from self._skip_words(form.separator)
            yield from self._skip_words(form.end)
        return head

    def _skip_words(self, pattern: str) -> Reader[None]:
        """As many of them as the model wrote."""
        for word in words(pattern):
            if not (word.isspace() or (yield from self._scanner.take(tags(word)))):
                return

    def _send(self, call: Call) -> None:
        assert call.name
        self._begin(call.name)
        self._write_arguments(call.arguments)

    def _begin(self, name: str) -> None:
        self._count += 1
        if self._wants_call():
            self._parts.append(CallStart(short_id(f"{self._seed}-{self._count}"), name))

    def _write_arguments(self, text: str) -> None:
        if self._wants_call():
            self._parts.append(CallArguments(text))

    def _wants_call(self) -> bool:
        return self._count == 1 or bool(self._calling and self._calling.parallel)
