"""Prints the time of each kernel in a step, from the files that kernel_trace.c writes.

Overlapped kernels start early, so a kernel's cost is the time from the previous kernel's end to its
own. Usage: summarize_trace.py TRACE_PREFIX
"""

import ctypes
import functools
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

MAX_GRAPH_COUNT, MAX_ROW_COUNT = 3, 30


class Kernel(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    configuration: str


@functools.cache
def demangle_name(symbol: str) -> str:
    """Returns a kernel's name and template arguments, without its namespace and parameters."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    name = (demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", name)
    return re.sub(r"\([^()]*\)$", "", name)[:80]


def read_graph_launches(path: Path) -> list[list[Kernel]]:
    """The kernels of one graph launch share a correlation id; any other kernel has its own."""
    launches = defaultdict(list)
    # The text after the last newline is empty, or a record truncated by SIGKILL.
    for line in path.read_text(errors="replace").split("\n")[:-1]:
        start_ns, end_ns, correlation_id, grid, shared_bytes, symbol = line.split("\t")
        configuration = f"{grid} | {int(shared_bytes) >> 10}"
        kernel = Kernel(int(start_ns), int(end_ns), demangle_name(symbol), configuration)
        launches[correlation_id].append(kernel)
    return [sorted(x, key=lambda kernel: kernel.end_ns) for x in launches.values() if len(x) > 1]


def get_duration_ns(launch: list[Kernel]) -> int:
    return launch[-1].end_ns - min(kernel.start_ns for kernel in launch)


def get_costs_ns(launch: list[Kernel]) -> list[int]:
    starts_ns = [min(kernel.start_ns for kernel in launch), *(x.end_ns for x in launch[:-1])]
    return [kernel.end_ns - start_ns for kernel, start_ns in zip(launch, starts_ns, strict=True)]


def format_graph(launches: list[list[Kernel]]) -> str:
    """All launches have the same sequence of kernels."""
    costs_us = defaultdict(list)
    previous_name = "-"
    samples_by_index = zip(*map(get_costs_ns, launches), strict=True)
    for kernel, samples_ns in zip(launches[0], samples_by_index, strict=True):
        key = f"`{kernel.name}` | {kernel.configuration} | {previous_name}"
        costs_us[key].append(statistics.median(samples_ns) / 1e3)
        previous_name = kernel.name.partition("<")[0]
    duration_us = statistics.median(map(get_duration_ns, launches)) / 1e3
    lines = [
        f"{len(launches)} launches of {len(launches[0])} kernels, {duration_us:.0f} us each:\n",
        "| Total, us | Calls | Each, us | Kernel | Grid | Shared KiB | After |",
        "|--:|--:|--:|---|---|--:|---|",
    ]
    rows = sorted(costs_us.items(), key=lambda item: -sum(item[1]))
    if rest := [cost for _, costs in rows[MAX_ROW_COUNT:] for cost in costs]:
        rows[MAX_ROW_COUNT:] = [("all others | | |", rest)]
    for key, costs in rows:
        lines.append(f"| {sum(costs):.0f} | {len(costs)} | {statistics.mean(costs):.1f} | {key} |")
    return "\n".join(lines)


def summarize_trace(prefix: Path) -> str:
    """Returns Markdown tables of the graphs with most total time. Raises ValueError without any."""
    graphs = defaultdict(list)
    for path in prefix.parent.iterdir():
        if path.name.startswith(prefix.name + "."):
            for launch in read_graph_launches(path):
                graphs[tuple((x.name, x.configuration) for x in launch)].append(launch)
    if not graphs:
        raise ValueError(f"CUPTI recorded no graph launch in {prefix.name}.PID")
    ranked = sorted(graphs.values(), key=lambda launches: -sum(map(get_duration_ns, launches)))
    return "\n\n".join(map(format_graph, ranked[:MAX_GRAPH_COUNT]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        print(summarize_trace(Path(sys.argv[1])))
    except (OSError, ValueError) as error:
        sys.exit(f"summarize_trace.py: {error}")
