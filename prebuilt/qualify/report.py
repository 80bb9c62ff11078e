"""A receipt as one self-contained page: no script, nothing fetched."""

import math
import statistics
from html import escape

from prebuilt.core import agreement, pilot
from prebuilt.core.documents import Json

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1c2530 }
table { border-collapse: collapse } td, th { padding: .15rem .6rem; text-align: left; border-bottom: 1px solid #e3e7ec }
td:first-child { overflow-wrap: anywhere } .n { text-align: right; font-variant-numeric: tabular-nums }
.bad { color: #b3261e } svg { display: block; max-width: 100%; overflow: visible } text { font-size: 12px; fill: #556 }
"""
_COLOURS = {"candidate": "#1769aa", "baseline": "#d9822b"}
_DECADES, _WIDTH, _BINS = (-8, 1), 360, 60


def page(name: str, receipt: Json) -> str:
    count, samples = receipt["samples"]["count"], receipt["samples"]
    rows = agreement.rows(receipt)
    if receipt["kind"] == "pilot":
        outcome = pilot.judge(receipt)
        result, findings = outcome.result, outcome.findings()
    else:
        findings = agreement.faults(receipt)
        result = pilot.FAIL if findings else pilot.PASS
    title = escape(f"{name}, {receipt['kind']}: {result}")
    place = "CPU twins, not an Adreno GPU" if receipt["ran_on"] == "cpu twins" else "its target"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>{title}</title><style>{_STYLE}</style>",
            f'<h1 class="{"" if result == pilot.PASS else "bad"}">{title}</h1>',
            f"<p>{count} {'synthetic' if samples['synthetic'] else 'real'} samples, run on {place}, under rule "
            f"{receipt['rule']} for {escape(receipt['precision'])}. Key {escape(receipt['key'][:16])}.</p>",
            f"<ul>{''.join(f'<li>{escape(finding)}</li>' for finding in findings)}</ul>",
            _latency(receipt),
            "<h2>Error per slice</h2><p>Worst first. Each tick is a sample; the red line is the limit.</p>",
            f"<table><tr><th>slice<th class=n>error<th class=n>limit<th class=n>cosine<th>{_error_axis()}<th>",
            *(_slice_row(row, receipt["slices"][row.name]["error"]) for row in rows),
            "</table></html>\n",
        ]
    )


def _x(error: float) -> int:
    low, high = _DECADES
    return round(_WIDTH * (min(max(math.log10(error or 1e-30), low), high) - low) / (high - low))


def _error_axis() -> str:
    labels = (f'<text x="{_x(10.0**n)}" y="12" text-anchor="middle">1e{n}</text>' for n in range(*_DECADES, 2))
    return f'<svg width="{_WIDTH}" height="16">{"".join(labels)}</svg>'


def _slice_row(row: agreement.Row, errors: list[float | None]) -> str:
    ticks = "".join(f"M{x} 3v10" for x in sorted({_x(math.inf if error is None else error) for error in errors}))
    plot = (
        f'<svg width="{_WIDTH}" height="16" role="img" aria-label="errors of the samples">'
        f'<path d="{ticks}" stroke="{_COLOURS["candidate"]}"/>'
        f'<path d="M{_x(row.limits["error"])} 0v16" stroke="#b3261e" stroke-width="2"/></svg>'
    )
    cosine = "" if row.cosine is None else f"{row.cosine:.6f}"
    return (
        f'<tr class="{"bad" if row.fault else ""}"><td>{escape(row.name)}<td class=n>{row.error:.2g}'
        f"<td class=n>{row.limits['error']:g}<td class=n>{cosine}<td>{plot}<td>{escape(row.fault)}"
    )


def _latency(receipt: Json) -> str:
    runs = {side: receipt[side]["milliseconds"] for side in _COLOURS if side in receipt}
    runs = runs or {"candidate": receipt["milliseconds"]}
    budget = [receipt["budget_ms"]] if "budget_ms" in receipt else []
    logs = [math.log(time) for times in (*runs.values(), budget) for time in times]
    low, span = min(logs) - 0.05, max(logs) - min(logs) + 0.1
    width, height, shapes, legend = 780, 130, [], []
    bins = {side: [int(_BINS * (math.log(time) - low) / span) for time in times] for side, times in runs.items()}
    tallest = max(each.count(index) for each in bins.values() for index in set(each))
    for side, times in runs.items():
        for index in sorted(set(bins[side])):
            bar = height * bins[side].count(index) / tallest
            shapes.append(
                f'<rect x="{index * width / _BINS:.1f}" y="{height - bar:.1f}" width="{width / _BINS - 1:.1f}" '
                f'height="{bar:.1f}" fill="{_COLOURS[side]}" opacity=".65"/>'
            )
        legend.append(f'<b style="color:{_COLOURS[side]}">{side}</b>: median {statistics.median(times):.3g} ms')
    for time in budget:
        shapes.append(
            f'<path d="M{width * (math.log(time) - low) / span:.0f} 0v{height}" stroke="#b3261e" stroke-width="2"/>'
        )
        legend.append(f'<b class="bad">budget</b>: {time:g} ms')
    for step in range(6):
        label = f"{math.exp(low + span * step / 5):.3g} ms"
        shapes.append(f'<text x="{width * step / 5:.0f}" y="{height + 16}" text-anchor="middle">{label}</text>')
    return (
        f"<h2>Step time</h2><p>{'; '.join(legend)}. Samples per bin, on a logarithmic time axis.</p>"
        f'<svg viewBox="-30 0 {width + 60} {height + 22}" width="{width + 60}" role="img" aria-label="step times">'
        f'<path d="M0 {height}h{width}" stroke="#889"/>{"".join(shapes)}</svg>'
    )
