"""Turns measurements into Markdown tables."""

import statistics
from typing import Any

Result = dict[str, Any]

TARGETS = {
    "nested_tensor": 2,
    "to_padded": 4,
    "from_padded": 2,
    "pack, unsorted": 10,
    "pack, sorted": 3,
    "pad_packed": 3,
    "constant_pad_nd": 2,
    "cat": 2,
    "sparse_mul": 3,
    "sum": 1,
    "mean": 1,
    "max": 3,
    "tensor, tiny batch": 8,
    "tensor, large batch": 0.95,
    "tensor, from lists": 10,
    "two levels, pooling": 1,
    "attention, short": 4,
    "attention, long": 1.2,
    "attention by hand, long": 1,
    "MiniLM": 1.1,
    "ResNet-18, large": 1,
    "wav2vec2": 1.1,
    "MPNet": 1.8,
    "within sets": 3,
}
# Targets against one peer, fastest or not: the operator, the peer, the ratio, and a case that is left out.
PEER_TARGETS = [
    ("sum", "segment_reduce", 10, ""),
    ("mean", "segment_reduce", 10, ""),
    ("softmax", "fbgemm", 8, "tokens"),
    ("two levels, from lists", "loop", 10, ""),
    ("MiniLM", "padded", 5, ""),
    ("MiniLM", "sorted, then padded", 2, ""),
]
FLOOR, ALLOWANCE_SECONDS = 0.95, 3e-6
HEADER = ["Operator", "Case", "Python", "torch.ops", "Compiled", "Fastest peer", "Ratio", "With THP", "Limit"]


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def ratio(result: Result | None) -> float | None:
    return min(result["peers"].values()) / result["ours"]["python"] if result and result["peers"] else None


def times(factor: float | None) -> str:
    return "" if factor is None else f"{factor:.2f}x"


def loses(result: Result) -> bool:
    factor = ratio(result)
    return factor is not None and factor < FLOOR and result["ours"]["python"] * (1 - factor) > ALLOWANCE_SECONDS


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: list[str], rows: list[str]) -> str:
    return "\n".join([table_row(header), "|---" * len(header) + "|", *rows])


def case_row(result: Result) -> str:
    peers = result["peers"]
    best = min(peers, key=peers.get, default=None)
    return table_row(
        [
            result["family"],
            result["case"] + (", backward" if result["backward"] else ""),
            *(duration(result["ours"].get(name)) for name in ("python", "torch.ops", "compiled")),
            f"{duration(peers[best])} ({best})" if best else "; ".join(result["notes"]),
            times(ratio(result)) + (" **loses**" if loses(result) else ""),
            times(ratio(result.get("thp"))),
            duration(result["limit"]),
        ]
    )


def memory_table(results: list[Result]) -> str:
    rows = []
    for result in results:
        if sizes := list(result["memory"].values()):
            cells = [f"{size / 1e6:,.1f} MB" for size in sizes]
            cells[1] += f" ({list(result['memory'])[1]})"
            rows.append(table_row([f"{result['family']}: {result['case']}", *cells, times(sizes[1] / sizes[0])]))
    return table(["Case", "Ragged", "Dense", "Ratio"], rows)


def geometric_ratio(results: list[Any]) -> float | None:
    ratios = [factor for factor in map(ratio, results) if factor]
    return statistics.geometric_mean(ratios) if ratios else None


def mean_ratio(results: list[Result | None]) -> str:
    return times(geometric_ratio(results))


def summary(results: list[Result]) -> str:
    rows = []
    for family in dict.fromkeys(result["family"] for result in results):
        own = [result for result in results if result["family"] == family]
        forward, backward = ([result for result in own if result["backward"] == way] for way in (False, True))
        means = map(mean_ratio, (forward, backward, [result.get("thp") for result in forward]))
        target = (
            "" if any(word in family for word in ("odd shapes", "ten times", "sweep")) else f"{TARGETS.get(family, 2)}x"
        )
        rows.append(table_row([family, target, *means, f"{sum(map(loses, own))} of {len(own)}"]))
    for family, peer, factor, left_out in PEER_TARGETS:
        own = [r for r in results if r["family"] == family and peer in r["peers"] and r["case"] != left_out]
        own = [r | {"peers": {peer: r["peers"][peer]}} for r in own]
        means = (mean_ratio([r for r in own if r["backward"] == way]) for way in (False, True))
        rows += [table_row([f"{family}, against {peer}", f"{factor}x", *means, "", ""])] if own else []
    return table(["Operator", "Target", "Forward", "Backward", "Forward with THP", "Cases that lose"], rows)
