"""Turns flags that may be vLLM's into a command's own."""

from collections.abc import Iterable
from difflib import get_close_matches

from baton.options.spelling import vllm_flags as vllm
from baton.options.spelling.parallelism import settle_parallelism
from baton.options.spelling.vllm_values import Flags
from baton.options.spelling.words import Given, OwnFlags, Takes

_PAGE = "docs/from-vllm.md maps vLLM's and SGLang's flags to Baton's"
_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_SETTLED_LAST = ("model", "data-parallel-size")  # they are no flags of Baton's, and each takes one value


class Translation:
    """It gathers every problem, so that a long command needs only one round of mending."""

    def __init__(self, own: OwnFlags, elsewhere: dict[str, str]) -> None:
        """`elsewhere` names the command that takes each of Baton's other flags."""
        self._own, self._elsewhere = own, elsewhere
        self._flags = Flags()
        self.variables: dict[str, str] = {}  # for the environment
        self.notes: list[str] = []
        self.problems: list[str] = []

    def add(self, source: Iterable[Given]) -> None:
        """A flag of this source replaces all that earlier sources gave it."""
        flags = Flags()
        for given in source:
            try:
                for name, values in self._translate(given).items():
                    repeats = self._own.get(name) is Takes.MANY and values
                    flags[name] = [*(flags.get(name) or ()), *(values or ())] if repeats else values
            except ValueError as why:
                self.problems.append(f"{'' if given.name.startswith('-') else '--'}{given.name}: {why}.")
        self._flags |= flags

    def taken_back(self) -> list[str]:
        """The variables of flags that were turned off, which would otherwise turn them on again."""
        off = (name for name, values in self._flags.items() if values is None and name in self._own)
        return [f"BATON_{name.upper().replace('-', '_')}" for name in off]

    def words(self, loose: list[str]) -> list[str]:
        """The command line for typer. `loose` is what belongs to no flag: MODEL, if it was given so."""
        flags = {name: values for name, values in self._flags.items() if values is not None}
        model = flags.pop("model", [])
        if flags.get("speculate") == ["mtp"] and flags.get("draft-model") == (loose or model):
            del flags["draft-model"]  # vLLM may name the model itself as the source of its MTP head
        try:
            settle_parallelism(flags)
        except ValueError as why:
            self.problems.append(str(why))
        self.problems += [f"--{name}: {self._unknown(name)}." for name in flags if name not in self._own]
        switches = [f"--{name}" for name, values in flags.items() if not values]
        valued = [f"--{name}={value}" for name, values in flags.items() for value in values]
        return [*switches, *valued, "--", *(loose or model)]

    def _translate(self, given: Given) -> Flags:
        name, values = vllm.RENAMED.get(given.name, given.name), given.values
        if name in vllm.CONVERTED:
            parts = values if name == "allowed-origins" else [_one(values)]
            return vllm.CONVERTED[name](",".join(parts))
        if name in self._own or name in self._elsewhere or name in _SETTLED_LAST:
            return {name: self._own_values(name, values)}
        if self._own.get(name.removeprefix("no-")) is Takes.NOTHING:
            return {name.removeprefix("no-"): None}
        if values and vllm.is_switch(name):
            name, values = name if _truth(values) else f"no-{name}", []
        if name in vllm.SWITCHES:
            return vllm.SWITCHES[name]
        if name in vllm.VARIABLES:
            self.variables |= {vllm.VARIABLES[name]: _one(values)} if values else {}
        elif not self._is_always_so(name, values):
            self._pass_over(name)
        return {}

    def _own_values(self, name: str, values: list[str]) -> list[str] | None:
        takes = self._own.get(name, Takes.ONE if name in _SETTLED_LAST else None)
        if takes is Takes.NOTHING:
            return [] if not values or _truth(values) else None
        return values if takes is None or (takes is Takes.MANY and values) else [_one(values)]

    @staticmethod
    def _is_always_so(name: str, values: list[str]) -> bool:
        usual = vllm.ALWAYS_WITH.get(name, "").split()
        return vllm.is_among(name, vllm.ALWAYS) or (len(values) == 1 and values[0].lower() in usual)

    def _pass_over(self, name: str) -> None:
        """Raises ValueError, unless the flag makes no difference."""
        feature, instead = name.removeprefix("no-"), vllm.reason_in(vllm.INSTEAD, name)
        if reason := vllm.reason_in(vllm.NO_EFFECT, feature):
            self.notes.append(f"--{name} has no effect: {reason}.")
        elif name != feature and (feature in vllm.SWITCHES or vllm.reason_in(vllm.INSTEAD, feature)):
            return  # it turns off what is off
        elif not instead and vllm.is_among(feature, vllm.ALWAYS):
            self.notes.append(f"--{name} has no effect: Baton always does that.")
        else:
            raise ValueError(instead or self._unknown(name))

    def _unknown(self, name: str) -> str:
        if command := self._elsewhere.get(name):
            return f"that is a flag of `baton {command}`"
        close = get_close_matches(name, [*self._own, *vllm.RENAMED, *vllm.CONVERTED], n=1, cutoff=0.75)
        return "there is no such flag. " + (f"The nearest is --{close[0]}" if close else _PAGE)


def _one(values: list[str]) -> str:
    if len(values) != 1:
        raise ValueError(f"it takes one value, and has {len(values)}")
    return values[0]


def _truth(values: list[str]) -> bool:
    if len(values) != 1 or values[0].strip().lower() not in _TRUTH:
        raise ValueError("it is a switch, and takes no value but true or false")
    return _TRUTH[values[0].strip().lower()]
