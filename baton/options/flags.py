"""Groups of flags that several commands share. A group is a dataclass, and each field gets a `BATON_*` variable."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import typer

T = TypeVar("T")


def flag(default: T, help: str, *, also: str | None = None, **options: Any) -> T:
    """`also` is a second environment variable, and `options` are typer's."""
    return dataclasses.field(default=default, metadata={"help": help, "also": also, "options": options})


def _parameters(group: Any) -> list[inspect.Parameter]:
    hints, parameters = get_type_hints(group), []
    for field in dataclasses.fields(group):
        name, about = field.name.replace("_", "-"), field.metadata
        variable = f"BATON_{field.name.upper()}"
        option = typer.Option(
            f"--{name}",
            help=about["help"],
            rich_help_panel=group.__doc__,
            **{"envvar": [variable, about["also"]] if about["also"] else variable} | about["options"],
        )
        annotation = cast(Any, Annotated)[hints[field.name], option]
        parameters.append(
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
        )
    return parameters


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of the command's dataclass parameters, and calls the command with the dataclasses."""
    plain, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = cast(Any, parameter.annotation)
        else:
            plain.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    parameters = plain + [parameter for group in groups.values() for parameter in _parameters(group)]

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread
