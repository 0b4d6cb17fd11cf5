"""Reads --config FILE: a YAML map from flags' names to their values, as vLLM's."""

import json

import yaml

from baton.options.spelling.words import Given, OwnFlags, Takes
from node.weights.paths import expanded

_NULL, _BOOL = "tag:yaml.org,2002:null", "tag:yaml.org,2002:bool"
_GUARDS = "api-key", "admin-key", "admin-api-key", "cluster-secret", "tenants"


def read_config(name: str, own: OwnFlags) -> list[Given]:
    """Raises ValueError."""
    path = expanded(name.strip())
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        if root is None:  # as a failed export leaves it; serving on would drop its keys
            raise ValueError("it is empty")
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must map flags to values, as in `max-model-len: 8192`")
        nodes = {_text(key).strip().lstrip("-").replace("_", "-"): value for key, value in root.value}
        if len(nodes) < len(root.value):
            raise ValueError("it gives a flag twice. To repeat a flag, give it a list")
        if "config" in nodes:
            raise ValueError("it names another config file")
        blank = [flag for flag, node in nodes.items() if node.tag == _NULL or node.value == []]
        if guard := next((flag for flag in blank if flag in _GUARDS), None):  # serving on would let anyone in
            raise ValueError(f"{guard} is empty. Give it a value, or leave it out")
        return [_given(flag, node, own) for flag, node in nodes.items() if flag not in blank]
    except OSError as error:
        raise ValueError(f"--config: {path} can't be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"--config: {path}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"--config: {path}: {str(error).splitlines()[0]}.") from None


def _given(name: str, node: yaml.Node, own: OwnFlags) -> Given:
    if node.tag == _BOOL and name not in own:
        return Given(name if yaml.safe_load(node.value) else f"no-{name}")
    values = list(map(_text, node.value if isinstance(node, yaml.SequenceNode) else [node]))
    is_list_in_one = own.get(name) is Takes.ONE and name.endswith(("devices", "ports", "ranks"))
    return Given(name, [",".join(values)] if is_list_in_one else values)


def _text(node: yaml.Node) -> str:
    """A scalar stays as it was written, so `off` is not false, and a key of 0123 is not 83."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(yaml.SafeLoader("").construct_document(node))
