"""Writes results into the pages in docs/benchmarks, which are their only copy.

Each benchmark file has a block between `<!-- path -->` and `<!-- end -->`, where `path` is relative
to benchmarks/.
"""

import re
from pathlib import Path

PAGE_DIRECTORY = Path(__file__).parents[2] / "docs" / "benchmarks"


def record_results(benchmark_path, lines):
    block = re.compile(rf"(<!-- {re.escape(benchmark_path)} -->\n).*?(<!-- end -->)", re.DOTALL)
    text = "\n" + "\n".join(lines).strip() + "\n\n"
    for path in PAGE_DIRECTORY.glob("*.md"):
        page, match_count = block.subn(lambda match: match[1] + text + match[2], path.read_text())
        if match_count:
            path.write_text(page)
            return
    raise LookupError(f"No page in {PAGE_DIRECTORY} has a block for {benchmark_path}.")
