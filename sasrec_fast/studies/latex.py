"""A table as LaTeX, for `\\input` in a document that loads booktabs."""

from .result import Table

_ESCAPES = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
        **{sign: f"{{{sign}}}" for sign in "[*"},  # either would be read as part of the line break before it
        **{sign: f"${sign}$" for sign in "<>|"},
        **dict.fromkeys(map(chr, [*range(32), 127]), " "),
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "±": r"$\pm$",
    }
)


def latex(table: Table) -> str:
    header, *rows = (
        " & ".join(cell.translate(_ESCAPES) for cell in row) + r" \\"
        for row in (table.columns, *table.texts())
    )
    sides = "".join("l" if kind == "text" else "r" for kind in table.columns.values())
    lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])
