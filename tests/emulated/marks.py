"""Reading a CUDA source whose comments say where each of its planted bugs may be named."""

import re


def marked_lines(source):
    """For each kernel and bug, the kinds and lines of its hazards. Bug 0 is the right kernel."""
    found, name = {}, None
    for number, line in enumerate(source.splitlines(), 1):
        if start := re.match(r'KERNEL\((\w+)\)|extern "C".* void (\w+)\(', line):
            found[(name := start[1] or start[2]), 0] = set()
        for bug, kind in re.findall(r"(\d+): (\w+)", line.partition("  // ")[2]):
            found.setdefault((name, int(bug)), set()).add((kind, number))
    return found
