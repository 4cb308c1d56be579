"""Reads the table of fallbacks: which model answers when another cannot."""

from collections.abc import Iterable, Mapping

from tokenroom_protocol.wire import NAME_CHARS


def checked_entry(entry: str) -> str:
    names = [part.strip().strip("\"'") for part in entry.split("=")]
    is_list = any("," in name or name.startswith("[") for name in names)
    if len(names) != 2 or is_list or not all(0 < len(name) <= NAME_CHARS for name in names):
        raise ValueError("should be MODEL=FALLBACK, and for a chain big=small,small=tiny")
    if "*" in entry:
        raise ValueError("takes no patterns, so name each model, as in big=small")
    return "=".join(names)


def read_table(entries: Iterable[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """Return each model's fallback, under their real names. Raise ValueError if that is unclear."""
    table: dict[str, str] = {}
    written: dict[str, str] = {}
    for entry in entries:
        names = entry.split("=")
        model, fallback = (aliases.get(name, name) for name in names)
        meant = " and ".join(f"{name} means {aliases[name]}" for name in names if name in aliases)
        shown = f"{entry} (where {meant})" if meant else entry
        if table.setdefault(model, fallback) != fallback:
            raise ValueError(
                f"{model} has two fallbacks, in {written[model]} and {shown}. "
                f"Keep one, or make a chain: {model}={table[model]},{table[model]}={fallback}"
            )
        written[model] = shown
        if (chain := chain_of(model, table))[-1] in table:
            circle = ", ".join(written[name] for name in chain)
            raise ValueError(f"{model} would fall back to itself, by {circle}. Remove {entry}")
    return table


def chain_of(model: str, table: Mapping[str, str]) -> list[str]:
    """Return the model and then its fallbacks, in the order in which they are tried."""
    chain = [model]
    while (fallback := table.get(chain[-1])) is not None and fallback not in chain:
        chain.append(fallback)
    return chain
