"""The tutorial's commands, on a generated log that has the real one's columns and faults."""

import csv
import json
import re
import shlex
from datetime import date, timedelta
from pathlib import Path

from click.testing import CliRunner

from sasrec_fast.cli import main
from sasrec_fast.data import shop_log

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
QUICK = ["--dim", "16", "--blocks", "1", "--epochs", "2"]
CODES = {"laptop": "22423", "mouse": "22697", "printer": "22698"}
CUSTOMERS, NEVER = 200, {"POST", "discontinued"}


def write_export(path):
    """Gives what each customer has bought."""
    shop, bought = shop_log(CUSTOMERS + 10), {}
    with path.open("w", newline="") as file:
        write = csv.writer(file).writerow
        write(["InvoiceNo", "StockCode", "Description", "Quantity", "InvoiceDate", "CustomerID"])
        for user, rows in enumerate(shop.histories):
            names, customer = shop.items.texts(rows), f"{12347 + user}.0" * (user < CUSTOMERS)
            for visit in range(0, len(names), 4):
                day = date(2011, 1, 1) + timedelta(user % 10 + 5 * visit)
                lines = [(CODES.get(name, name), name.upper()) for name in names[visit : visit + 4]]
                for code, title in [*lines, ("POST", "POSTAGE"), *[("discontinued", "JAM")] * (visit == 0)]:
                    write([f"{user}-{visit}", code, title, 1, day, customer])
                    bought.setdefault(customer.removesuffix(".0"), set()).add(code)
    del bought[""]
    return bought


def test_the_tutorial_runs(served, until, tmp_path, monkeypatch):
    def run(words):
        done = CliRunner().invoke(main, words[1:] + QUICK * (words[1] == "train"), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    def ask(words):
        path = "/" + words[1].split("/", 3)[3]
        return server.client.post(path, json=json.loads(words[3])).raise_for_status().json()

    monkeypatch.chdir(tmp_path)
    bought = write_export(tmp_path / "online-retail.csv")
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("&&\n", "\n")
    commands = [shlex.split(line) for line in script.splitlines() if not line.startswith("pip ")]
    start = next(place for place, words in enumerate(commands) if words[1] == "serve")
    assert "look like fees" in "".join(map(run, commands[:start]))
    with served(*commands[start][2:]) as server:
        answers = [ask(words) for words in commands[start:] if words[0] == "curl"]
        with (tmp_path / "online-retail.csv").open("a") as export:
            export.write("new,22423,LAPTOP,1,2011-04-01,12347.0\n")
        said = "".join(run(words) for words in commands[start + 1 :] if words[0] != "curl")
        until(lambda: server.client.get("/health").json()["model"] != answers[0]["model"])
    assert "the old model is kept" in said

    also_bought, for_you, *_ = lists = [{row["item"] for row in answer["items"]} for answer in answers]
    assert also_bought and "22423" not in also_bought and for_you and not NEVER & set().union(*lists)
    assert not any(answer["popular"] or answer["unknown"] or "unknown_user" in answer for answer in answers)
    mail = list(csv.DictReader((tmp_path / "email.csv").read_text().splitlines()))
    assert len(mail) == 5 * CUSTOMERS and {row["user"] for row in mail} == bought.keys()
    assert all(row["title"] and row["item"] not in NEVER | bought[row["user"]] for row in mail)
