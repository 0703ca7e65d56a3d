"""Markdown tables, printed a line at a time so that a long run shows its progress."""


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    line(*columns)
    line(*["---"] * len(columns))


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{float(f'{value:.3g}'):,.0f}"


def milliseconds(seconds: float) -> str:
    return figure(1e3 * seconds)


def megabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e6:,.0f}"


def verdict(ratio: float, target: float) -> str:
    """Whether we are as many times faster as we mean to be, or else by how much we fall short."""
    outcome = "met" if ratio >= target else f"SHORT by {1 - ratio / target:.0%}"
    return f"{figure(target)}: {outcome}"
