"""Runs the cases on a GPU, and writes their table."""

import json
import logging
import warnings
from pathlib import Path

import torch

from . import harness, report

# Those that fit the time of `make gpu-check`.
CASES = "|".join(
    [
        "^BERT-base step",
        "^(nested_tensor|to_padded|from_padded|pack, .*|pad_packed|flip|spread|slice|gather): (hist|text|prot)",
        "^(cat|constant_pad_nd): (200 MB|images)",
        "^(sum|max|var|logsumexp|softmax|cumsum|sort|topk|bmm|bmm_transposed): (hist|text|prot)",
        "odd shapes",
        "^attention(?! by hand).*: (1,024|64 of|8 of|one of).*[0-9]$",
        "^attention by hand.*: (1,024|64 of)",
    ]
)
BACKWARD = "^(attention|softmax:|var:|max:|bmm:)"
HEADER = ["Operator", "Case", "Ours", "Padded", "Ratio", "Fastest peer", "Ratio", "Share of the limit"]


def case_row(result: report.Result) -> str:
    ours, peers = result["ours"]["python"], result["peers"]
    padded, best = peers.get("padded"), min(peers, key=peers.get, default=None)
    return report.table_row(
        [
            result["family"],
            result["case"] + (", backward" if result["backward"] else ""),
            report.duration(ours),
            report.duration(padded),
            report.times(padded and padded / ours),
            f"{report.duration(peers[best])} ({best})" if best else "; ".join(result["notes"]),
            report.times(report.ratio(result)) + (" **loses**" if report.loses(result) else ""),
            "" if "step" in result["family"] else f"{result['limit'] / ours:.0%}",
        ]
    )


def run(cases: list[harness.Case], page: Path | None, store: Path | None) -> None:
    """In one process, since starting CUDA takes longer than most cases. The files are written after each case."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    heading = (
        "---\norphan: true\n---\n\n# GPU results\n\n"
        "`make gpu-check` writes this page. [CUDA](cuda.md#checking-a-gpu) has the method. "
        f"These are from an {torch.cuda.get_device_name()}, with torch {torch.__version__}.\n\n"
    )
    print(report.table(HEADER, []))
    results = []
    for case in sorted(cases, key=lambda case: "compiled" in case.name):  # those take longest
        for backward in [False, True] if case.trains and case.matches(BACKWARD) else [False]:
            results.append(harness.measure(case, "cuda", backward, False))
            print(case_row(results[-1]), flush=True)
            if page:
                page.write_text(heading + report.table(HEADER, list(map(case_row, results))) + "\n")
            if store:
                store.write_text(json.dumps(results))
