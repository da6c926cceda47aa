"""Times torch_ragged against its peers: ``python -m benchmarks [pattern]``."""

import argparse
import importlib
import json
import logging
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import (
    attention,
    chart,
    copying,
    gpu,
    harness,
    hugging_face,
    items,
    loading,
    models,
    nesting,
    perception,
    report,
    sparse,
    sweep,
    tensor,
    workloads,
)


def measure(index: int, device: str, backward: bool, compiled: bool, thp: bool) -> report.Result:
    """Runs in a process of its own, since huge-page advice can outlive a tensor and speed up the next case."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(thp))  # torch reads it at the first allocation
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return harness.measure(CASES[index], device, backward, compiled)


def in_new_process(*arguments: object) -> report.Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *arguments).result()


def key(case: harness.Case, backward: bool) -> str:
    return f"{case.family}: {case.name}{', backward' * backward}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for 'operator: case'")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--forward", action="store_true", help="skip the backward passes")
    parser.add_argument("--thp", default="^$", help="the cases to time with torch's own huge pages too")
    parser.add_argument("--compiled", default="^$", help="the cases to time through torch.compile too")
    parser.add_argument("--output", type=Path, help="write the tables to this Markdown file, and a chart beside it")
    parser.add_argument(
        "--store", type=Path, help="keep results in this JSON file, so that the tables join several runs"
    )
    options = parser.parse_args()

    # Once, and not in the process of each case.
    importlib.import_module("torch._dynamo")
    workloads.with_fbgemm(print)
    chosen = [
        (i, case) for i, case in enumerate(CASES) if case.matches(options.pattern) and options.device in case.devices
    ]
    if options.device == "cuda":
        gpu.run(
            [case for _, case in chosen if options.pattern or case.matches(gpu.CASES)], options.output, options.store
        )
        return
    results = []
    stored = json.loads(options.store.read_text()) if options.store and options.store.exists() else {}
    print(report.table(report.HEADER, []))
    for done, (index, case) in enumerate(chosen, 1):
        for backward in [False, True] if case.trains and not options.forward else [False]:
            compiled = case.compiles and case.matches(options.compiled)
            result = in_new_process(index, options.device, backward, compiled, False)
            if case.matches(options.thp) and not backward:
                result["thp"] = in_new_process(index, options.device, False, False, True)
            results.append(result)
            print(report.case_row(result), f"{done}/{len(chosen)}", flush=True)
            stored[key(case, backward)] = result
            if options.store:
                options.store.write_text(json.dumps(stored))
    if options.output:
        keys = [key(case, backward) for case in CASES for backward in (False, True)]
        write_page(options.output, [stored[each] for each in keys if each in stored])
    print(f"\n{report.summary(results)}")
    if any(result["memory"] for result in results):
        print(f"\n{report.memory_table(results)}")


def write_page(path: Path, results: list[report.Result]) -> None:
    chart.draw(results, path.with_suffix(".svg"))
    cases = report.table(report.HEADER, [report.case_row(result) for result in results])
    path.write_text(
        f"# Benchmark results\n\n`make bench` writes this page. [Performance](performance.md) has the method.\n\n"
        f"{report.summary(results)}\n\n## Peak memory\n\n{report.memory_table(results)}\n\n## Cases\n\n{cases}\n"
    )


CASES = [
    *copying.cases(),
    *sparse.cases(),
    *tensor.cases(),
    *nesting.cases(),
    *items.cases(),
    *attention.cases(),
    *loading.cases(),
    *models.cases(),
    *hugging_face.cases(),
    *perception.cases(),
    *sweep.cases(),
]
main()
