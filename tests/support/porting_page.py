"""Parses the table rows of docs/porting.md, and runs their code."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

PAGE_TEXT = (Path(__file__).parents[2] / "docs/porting.md").read_text(encoding="utf-8")


def find_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE_TEXT, re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Row:
    section: str
    family: str
    names: tuple
    code: str
    note: str
    is_compared: bool


def parse_rows(text):
    section = header = None
    for line in text.splitlines():
        if line.startswith("## "):
            section = line[3:]
        cells = [cells_by_column.strip() for cells_by_column in line.split("|")[1:-1]]
        if not line.startswith("|"):
            header = None
        elif header is None:
            header = cells
        elif set(cells) != {"---"}:
            cells_by_column = dict(zip(header, cells, strict=True))
            names = tuple(re.findall("`(.+?)`", cells_by_column["TensorFlow"]))
            (code,) = re.findall("`(.+?)`", cells_by_column["tfqueues"])
            is_compared = "†" not in cells_by_column["TensorFlow"]
            yield Row(
                section,
                cells_by_column.get("Family", ""),
                names,
                code,
                cells_by_column["Notes"],
                is_compared,
            )


ROWS = list(parse_rows(PAGE_TEXT))
ROWS_BY_NAME = {name: row for row in ROWS for name in row.names}
IMPORTS = {}
exec(next(block for block in find_code_blocks("python") if "array_ops" in block), IMPORTS)


def list_section_names(section, *, compared=None):
    rows = [row for row in ROWS if row.section == section and compared in (None, row.is_compared)]
    return [name for row in rows for name in row.names]


def run_row_in_scope(scope, name):
    """Run the code of row `name` in `scope`, and return its last expression or assigned value."""
    scope.update(IMPORTS)
    tree = ast.parse(ROWS_BY_NAME[name].code)
    last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else tree.body[-1]
    exec(compile(tree, name, "exec"), scope)
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), name, "eval"), scope)
    return scope[last.targets[0].id] if isinstance(last, ast.Assign) else None


def run_row_code(name, /, **variables):
    return run_row_in_scope(variables, name)


class CheckRegistry(dict):
    """Maps a row's name to a check, whose argument is a function that runs the row's code."""

    def register_for(self, *names):
        def register(check):
            self.update(dict.fromkeys(names or [check.__name__], check))
            return check

        return register

    def run(self, name):
        executed_names = []

        def run_row(**variables):
            executed_names.append(name)
            return run_row_code(name, **variables)

        assert name in self, "this row has no check, or its † is wrong"
        self[name](run_row)
        assert executed_names
