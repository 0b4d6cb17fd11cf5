"""A command that takes vLLM's spellings and --config."""

import os
import sys
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand, TyperOption

from baton.options.spelling.config_file import read_config
from baton.options.spelling.translation import Translation
from baton.options.spelling.words import Takes, split


class ServerCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = _flags_of(self)
        # `node` and `router` come last, so a flag that `serve` has too is put down to them.
        siblings = [each for each in ctx.parent.command.commands.values() if isinstance(each, ServerCommand)]
        translation = Translation(own, {name: str(each.name) for each in siblings for name in _flags_of(each)})
        try:
            given, loose = split(args, own)
            if any(each.name in ("help", "-h") for each in given):
                return super().parse_args(ctx, ["--help"])
            named = [value for each in given if each.name == "config" for value in each.values]
            for file in named or filter(str.strip, [os.environ.get("BATON_CONFIG", "")]):
                translation.add(read_config(file, own))
        except ValueError as problem:
            _refuse([str(problem)])
        translation.add(given)
        words = translation.words(loose)
        if translation.problems:
            _refuse(translation.problems)
        for note in translation.notes:
            print(f"Note: {note}", file=sys.stderr)
        os.environ.update(translation.variables)
        for variable in translation.taken_back():
            os.environ.pop(variable, None)
        return super().parse_args(ctx, words)


def _flags_of(command: TyperCommand) -> dict[str, Takes]:
    options = (each for each in command.params if isinstance(each, TyperOption))
    return {
        each.opts[0].removeprefix("--"): Takes.NOTHING if each.is_flag else Takes.MANY if each.multiple else Takes.ONE
        for each in options
    }


def _refuse(problems: list[str]) -> NoReturn:
    for problem in problems:
        print(f"Error: {problem}", file=sys.stderr)
    raise typer.Exit(2)  # as for typer's own errors of usage
