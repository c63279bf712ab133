import re
from html import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from small_runs import read_csv

from driftwise.evaluation.metrics import Spread
from driftwise.reports.tables import Cell, Table, as_latex, as_markdown, as_text, latex_text, write_table

NAMES = st.text("ab1_*`[]()<>|&~$#\\!{}%^-=:/.;", min_size=1, max_size=12)


def named(name):
    return Table(name, {name: {name: Cell(Spread(1.0))}}, notes=[f"On {name}"])


def test_a_cell_shows_the_deviation_the_loss_and_the_published_figure():
    assert str(Cell(Spread(71.14, 0.26), Spread(71.5, 0.1), gain=-0.6)) == "71.1 ± 0.3 ↓ (71.5)"
    assert str(Cell(Spread(-0.01), gain=-0.5)) == "0.0"


def test_csv_has_one_number_a_cell_and_no_formula(tmp_path):
    rows = {"=cmd()": {"@fog": Cell(Spread(-1.5, 0.25), Spread(2.0))}, "tent": {"@fog": Cell(Spread(0.0))}}
    write_table(Table("", rows, warnings=["Careful."]), tmp_path / "t")
    first, second = read_csv(tmp_path / "t.csv")
    assert first == {
        "Method": "'=cmd()", "'@fog": "-1.5", "'@fog deviation": "0.25", "'@fog published": "2.0",
        "Warning": "Careful.",
    }  # fmt: skip
    assert list(second.values())[1:4] == ["0.0", "", ""]


@given(NAMES)
def test_a_name_stays_text_in_markdown(name):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(as_markdown(named(name)))
    assert f"<td>{escape(name)}</td>" in html
    assert f"<p>On {escape(name)}</p>" in html


@given(NAMES)
def test_a_name_brings_no_command_into_latex(name):
    harmless = r"\\[&%$#_{}]|\\text(backslash|asciitilde|asciicircum|less|greater|bar)\{\}|\\`\{\}|\{[][*]?\}"
    assert not set(re.sub(harmless, "", latex_text(name))) & set("\\&%$#_{}~^[]*")


@pytest.mark.parametrize(
    ("name", "row"),
    [("\\input{x}", r"\textbackslash{}input\{x\} & 1.0 \\"), ("[a]\n\n50%--b", r"{[}a{]}  50\%-{}-b & 1.0 \\")],
)
def test_latex_rows(name, row):
    assert row in as_latex(named(name)).splitlines()


def test_a_wide_table_continues_below_without_losing_a_figure():
    row = {f"domain{number}": Cell(Spread(10.0 + number)) for number in range(15)}
    text = as_text(Table("Wide", {"tent\x1b[2J": row}), 60)
    assert max(map(len, text.splitlines())) <= 60
    assert re.findall(r"\d\d\.0", text) == [f"{10 + number}.0" for number in range(15)]
    assert "\x1b" not in text
