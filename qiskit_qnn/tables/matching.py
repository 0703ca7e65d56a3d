"""Finding a model's columns in a new table."""

from collections.abc import Sequence

from qiskit_qnn.errors import DataError
from qiskit_qnn.tables.cells import counted, listed, name_key, quoted


def match_by_name(source: str, names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Find each wanted column among ``names``, whatever its case or spacing."""
    keys = [name_key(name) for name in names]
    places: dict[str, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    # ``np.savetxt`` puts a # before the first name, which some readers keep and others don't.
    for key in set(map(name_key, wanted)) - places.keys():
        if keys and key.lstrip("# ") == keys[0].lstrip("# "):
            places[key] = [0]
    if absent := [quoted(name) for name in wanted if name_key(name) not in places]:
        raise DataError(
            f"{source} has no column {listed(absent)}. Add or rename one: "
            f"its columns are {listed(filter(None, names))}."
        )
    for name in wanted:
        if len(found := places[name_key(name)]) > 1:
            raise DataError(
                f"{source}: columns {found[0] + 1} and {found[1] + 1} are both named "
                f"{quoted(name)}, case and spacing aside. Rename one."
            )
    return [places[name_key(name)][0] for name in wanted]


def match_by_position(
    source: str,
    filled: Sequence[bool],
    wanted: Sequence[str],
    layout: Sequence[str],
    label: str | None,
) -> list[int]:
    """Find each wanted column in a table with no header.

    The table may follow the training file's ``layout``, with or without the label, or hold the
    features alone. ``filled`` says which of its columns hold anything: an empty one may be a
    feature with no values, or only padding.
    """
    features = set(wanted)
    layouts = [layout, [n for n in layout if n != label], [n for n in layout if n in features]]
    everywhere = list(range(len(filled)))
    used = [place for place in everywhere if filled[place]]
    start, end = min(used, default=0), max(used, default=-1) + 1

    def fitting(*choices: list[int]) -> set[tuple[int, ...]]:
        fits = [(n, places) for places in choices for n in layouts if len(n) == len(places)]
        maps = [dict(zip(names, places, strict=True)) for names, places in fits]
        return {tuple(place_of[name] for name in wanted) for place_of in maps}

    # Padding is usual at the edges. A gap between columns is padding only if nothing else fits.
    readings = fitting(everywhere, everywhere[:end], everywhere[start:end]) or fitting(used)
    if len(readings) == 1:
        return list(readings.pop())
    if readings:
        raise DataError(
            f"{source} has no header, and its empty columns leave it unclear which column is "
            f"which. Add a header row that names {listed(wanted)}."
        )
    raise DataError(
        f"{source} has no header and {counted(len(filled), 'column')}, but the model was trained "
        f"on a table of {len(layout)}. Give the same columns, with or without the label, "
        f"or add a header row that names {listed(wanted)}."
    )
