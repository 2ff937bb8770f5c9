import io
import zipfile
from datetime import date, datetime

import pytest

from sasrec_fast.data import ReadOptions, read_items, read_log
from sasrec_fast.errors import InputError

openpyxl = pytest.importorskip("openpyxl")

ROWS = [
    ["Sales, by day"],
    [],
    ["CustomerID", "StockCode", "InvoiceDate"],
    [17850, "007", datetime(2024, 2, 1, 8, 30)],
    [17850, 7, datetime(2024, 2, 1)],
    [17850.0, 'café, "big"', datetime(2024, 1, 2, 23, 59, 59)],
    [None, "POST", datetime(2024, 1, 2)],
]
EXPECTED = {"17850": ['café, "big"', "7", "007"]}
TITLES = [["sku", "title"], [7, "Mug"]]


def saved(book):
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def xlsx(rows):
    return saved(workbook(Orders=rows))


def xls(rows):
    xlwt = pytest.importorskip("xlwt")
    book = xlwt.Workbook()
    sheet, dated = book.add_sheet("Orders"), xlwt.easyxf(num_format_str="M/D/YY h:mm")
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell, dated if isinstance(cell, date) else xlwt.Style.default_style)
    return saved(book)


def ods(rows):
    pytest.importorskip("odf")
    buffer = io.BytesIO()
    frame = pytest.importorskip("pandas").DataFrame([dict(enumerate(row)) for row in rows], dtype=object)
    frame.to_excel(buffer, engine="odf", header=False, index=False)
    return buffer.getvalue()


def zipped_xlsx(rows):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("Online Retail.xlsx", xlsx(rows))
        archive.writestr("~$Online Retail.xlsx", "Excel's lock")
    return buffer.getvalue()


@pytest.mark.parametrize("save", [xlsx, xls, ods, zipped_xlsx])
def test_a_sheet_reads_as_its_csv(save, load, by_user, write):
    log = load(save(ROWS))
    assert by_user(log) == EXPECTED
    assert log.times.tolist() == [n * log.report.time_scale for n in (1704239999, 1706745600, 1706776200)]
    assert log.report.dropped[0].first.endswith("line 7")
    assert read_items(write(save(TITLES))).titles == {"7": "Mug"}


def test_the_one_sheet_that_fits_is_read(write, by_user):
    book = workbook(Notes=[["made by", "Ann"], ["on", "Monday"]], Products=TITLES, Orders=ROWS, Copy=ROWS)
    book["Copy"].sheet_state = "hidden"
    path = write(saved(book), "shop.xlsx")
    assert by_user(read_log(path)) == EXPECTED
    assert read_items(path).titles == {"7": "Mug"}


def test_of_two_that_fit_none_is_guessed(write, by_user):
    path = write(saved(workbook(Old=ROWS[:4], New=[ROWS[2], *ROWS[4:]])), "shop.xlsx")
    with pytest.raises(InputError, match=r"(?s)Old, New.*--sheet"):
        read_log(path)
    with pytest.raises(InputError, match="Did you mean 'Old'"):
        read_log(path, ReadOptions(sheet="Olt"))
    for log in (read_log(path / "Old"), *(read_log(path, ReadOptions(sheet=name)) for name in ("Old", "2"))):
        assert by_user(log) == {"17850": ["007"]}
    assert by_user(read_log(path, ReadOptions(sheet="Old,New"))) == EXPECTED


def test_a_merged_cell_stands_for_each_of_its_rows(read):
    book = workbook(
        Orders=[[], [None, "user", "item"], [None, "u", "a"], [None, None, "b"], [None, "v", "c"]]
    )
    book["Orders"].merge_cells("B3:B4")
    assert read(saved(book)) == {"u": ["a", "b"], "v": ["c"]}


def test_ids_past_a_sheets_digits_are_pointed_out(load):
    assert "looks rounded" in load(xlsx([["user", "item"], [1, 12345678901234567890]])).report.notes[0]


def test_an_unusable_workbook(load):
    document = io.BytesIO()
    with zipfile.ZipFile(document, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    for content, message in [
        (saved(workbook()), "is empty"),
        (xlsx(ROWS)[:-30], "damaged"),
        (document.getvalue(), "is not a workbook"),
    ]:
        with pytest.raises(InputError, match=message):
            load(content)
