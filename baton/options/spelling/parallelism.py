"""The parallel sizes of vLLM and SGLang, whose meanings depend on each other, as Baton's."""


def settle_parallelism(flags: dict[str, list[str]]) -> None:
    """Replaces the data-parallel size, and the two switches that say what it means. Raises ValueError.

    Alone, that size makes whole replicas. With either switch, it makes workers that share the experts.
    """
    [size] = flags.pop("data-parallel-size", ["1"])
    vllms_switch = flags.pop("enable-expert-parallel", None) is not None
    sglangs_switch = flags.pop("enable-dp-attention", None) is not None
    if vllms_switch and "tp" in flags:
        flags.setdefault("ep", flags["tp"])
    if size == "1":
        return
    if sglangs_switch:
        _divide_among_replicas(flags, size)
    name, value = ("dp-attention", size) if vllms_switch or sglangs_switch else ("ranks", f"mixed={size}")
    if flags.setdefault(name, [value]) != [value]:
        raise ValueError(f"--data-parallel-size: it means --{name} {value}, so give only one of the two.")


def _divide_among_replicas(flags: dict[str, list[str]], size: str) -> None:
    """SGLang's --tp and --ep count the workers of all replicas, and Baton's those of one."""
    texts = [size, *flags.get("tp", ["1"]), *flags.get("ep", ["1"])]
    replicas, tp, ep = (int(text) if text.strip().isdecimal() else 0 for text in texts)
    if not (replicas and tp and ep) or tp % replicas:
        raise ValueError(
            f"--enable-dp-attention: --dp must divide --tp, and --ep be a count. They are {', '.join(texts)}."
        )
    flags |= {"tp": [str(tp // replicas)], "ep": [str(max(ep // replicas, 1))]}
