import pytest

from sasrec_fast.data import read_items
from sasrec_fast.errors import InputError

TITLES, CATEGORIES = {"007": "Heat, The", "7": "Up"}, {"007": ("Crime", "Drama")}


@pytest.mark.parametrize(
    "content",
    [
        'movieId,title,genres\n007,"Heat, The",Crime|Drama\n7,Up,(no genres listed)\n',
        "007::Heat, The::Crime|Drama\n7::Up::\n",
        "Category Name;Product Name;SKU\nCrime|Drama;Heat, The;007\n;Up;7\n",
        "id\tname\tcategory\n007\tHeat, The\tCrime|Drama\n7\t\t\n7\tUp\t\n7\tLater\t\n",
        '{"asin": "007", "title": "Heat, The", "categories": ["Crime", "Drama"]}\n'
        '{"asin": 7, "title": "Up"}\n',
    ],
)
def test_titles_and_categories(content, write):
    items = read_items(write(content))
    assert (items.titles, items.categories) == (TITLES, CATEGORIES)


def test_a_table_with_titles_alone():
    assert read_items({"item": [1.0, 2.0], "title": ["None", None]}).titles == {"1": "None"}


def test_a_file_with_nothing_to_show(write):
    with pytest.raises(InputError, match="columns: item, price"):
        read_items(write("item,price\n1,2\n"))


@pytest.mark.parametrize(("name", "count"), [("ml-1m-items.csv", 3_416), ("raw/movies.csv", 9_742)])
def test_real_files(name, count, real_file):
    assert len(read_items(real_file(f"data/{name}")).titles) == count


@pytest.mark.parametrize("content", ["id,category,title\na1,Kitchen,Mug\n", "sku,product\na1,Mug\n"])
def test_a_header_above_words_alone(content, write):
    assert read_items(write(content)).titles == {"a1": "Mug"}


def test_a_customers_name_is_never_a_title(write):
    with pytest.raises(InputError, match="no column that looks like a title"):
        read_items(write("customer_name,sku,ts\nAnn,a1,3\n"))


def test_an_unknown_header_does_not_stop_titles(write):
    assert read_items(write("Artikel;Titel\nA1;Tee\nA2;Kaffee\n")).titles["A1"] == "Tee"


def test_the_commonest_title_and_categories_count(write, block_sizes):
    rows = ["1,mailout,Post", *["1,Mug,Kitchen"] * 2, *["1,,", "1,NA,NA"] * 3, "2,First,", "2,Second,"]
    items = read_items(write("\n".join(["item,title,category", *rows])))
    assert (items.titles, items.categories) == ({"1": "Mug", "2": "First"}, {"1": ("Kitchen",)})


def test_a_real_log_as_its_own_items_file(real_file):
    titles = read_items(real_file("data/raw/online-retail.csv.gz")).titles
    assert titles["23203"] == "JUMBO BAG VINTAGE DOILY" and "mailout" not in map(
        titles.get, ("23202", "23203")
    )


@pytest.mark.parametrize("title", ["Mug, red\nlarge", "Mug\nred, large", "a,b,c\n\nd,e,f\n# g"])
@pytest.mark.parametrize(("header", "end"), [("item,title\n", ""), ("item,title,genres\n", ",x"), ("", "")])
def test_a_title_may_hold_commas_and_line_breaks(title, header, end, write, block_sizes):
    content = f'{header}1,"{title}"{end}\n2,Tea{end}\n3,"{title}"{end}\n'
    assert read_items(write(content)).titles == {"1": title, "2": "Tea", "3": title}
