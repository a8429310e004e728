import csv
import datetime
import enum
import io
import json
import tracemalloc
from decimal import Decimal
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.graph import MessagesState, StateGraph
from pydantic import BaseModel, Field

from onceward.cli.bulk import rows
from onceward.cli.bulk.batch import Columns, InputFile
from onceward.cli.bulk.cells import Schema


class Size(enum.Enum):
    SMALL = 1


class State(TypedDict):
    code: str
    count: NotRequired[int]
    price: float
    exact: Decimal
    rush: bool
    day: datetime.date
    tags: Annotated[list[str], lambda a, b: a + b]
    note: str | None
    either: int | str
    level: Literal[1, 2]
    size: Size


class Model(BaseModel):
    code: str
    count: int = Field(1, gt=0)


def batch_of(text, state=State, suffix="", name="", **columns):
    graph = StateGraph(state).add_node("a", lambda _: {}).set_entry_point("a").compile()
    batch = InputFile("g", Schema(graph), Columns(**columns), name)
    for row in rows.read(
        io.StringIO(text, newline="") if isinstance(text, str) else text, suffix, batch.check_header
    ):
        batch.add(row)
    return batch


def inputs(text, state=State, **options):
    return [item.input for item in batch_of(text, state, **options)]


def ids(text, **options):
    return [item.request_id for item in batch_of(text, **options)]


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("code", "007", "007"),
        ("code", "true", "true"),
        ("either", "007", "007"),
        ("count", "007", 7),
        ("count", "1,200,000", 1_200_000),
        ("price", "12", 12.0),
        ("price", "12,50", 12.5),
        ("price", "1,198.50", 1198.5),
        ("price", "1.198,50", 1198.5),
        ("exact", "0.10", Decimal("0.10")),
        ("rush", "FALSE", False),
        ("day", "2026-06-08", datetime.date(2026, 6, 8)),
        *(("day", text, datetime.date(2026, 6, 25)) for text in ("25.06.2026", "2026-6-25", "20260625")),
        ("day", "3 Jun 2026", datetime.date(2026, 6, 3)),
        ("tags", '["a"]', ["a"]),
        ("level", "2", 2),
        ("size", "1", Size.SMALL),
    ],
)
def test_a_cell_gets_its_fields_type(column, cell, value):
    quoted = cell.replace('"', '""')
    [row] = inputs(f'{column}\n"{quoted}"\n')
    assert repr(row) == repr({column: value})


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("price", "1,200"),
        ("price", "1.200"),
        ("price", "nan"),
        ("price", "$5"),
        ("price", "1,2,3"),
        ("count", "1.000"),
        ("count", "1.5"),
        ("rush", "maybe"),
        ("day", "08/06/2026"),
        ("day", "86400"),
        ("day", "03.06.2026"),
        ("day", "25.06.26"),
        ("tags", "a"),
    ],
)
def test_a_cell_without_one_reading_is_refused(column, cell):
    with pytest.raises(rows.BadRow, match=f"line 2: {column}: "):
        inputs(f"code;{column}\nx;{cell}\n")


def test_empty_cells():
    assert inputs("code,note,count,price\n,,,1\n") == [{"code": "", "note": None, "price": 1.0}]
    assert inputs("code,count\nx,\n", Model) == [{"code": "x"}]


def test_without_a_schema_cells_stay_text():
    assert inputs("a,b\n1,true\n", dict) == [{"a": "1", "b": "true"}]


def test_without_a_schema_only_the_layout_shows_a_title():
    for title in ("Orders\n\n", "Orders,\n"):
        assert inputs(f"{title}a,b\n1,2\n", dict) == [{"a": "1", "b": "2"}]
    with pytest.raises(rows.BadRow, match="line 2: 2 cells"):
        inputs("name\nSmith, Jo\nDoe, Al\n", dict)


def test_a_messages_cell_is_what_the_user_said():
    assert inputs("messages\nhello\n", MessagesState) == [{"messages": [("user", "hello")]}]


@pytest.mark.parametrize(
    "text",
    [
        "code,count\r\n007,2\r\n\r\n,\r\n",
        "code,count\r007,2\r",
        "\n\nCode;COUNT;;\n007;2;;",
        "sep=;\ncode;count\n007;2\n",
        "Orders for June\ncode,count\n007,2\n",
        "Orders, June 2026;\nExported 25.06.2026;\n;\ncode;count\n007;2\n",
        "Orders, June 2026\n\ncode,count\n007,2\n",
        "sep=;\nOrders\ncode;count\n007;2\n",
        "code\tcount\n007\t2\n",
        "code, count\n007, 2\n",
        '\n{"code": "007",\n "count": 2}\n\n',
        ' [\n{"code": "007", "count": 2}\n]\n',
    ],
)
def test_files_as_people_save_them(text):
    assert inputs(text) == [{"code": "007", "count": 2}]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"code": "a"}\n{"code": \n', "line 2: not JSON"),
        ('{"code": "a"\n{"code": "b"}\n', "line 1: not JSON"),
        ('{"code": "a"}\n\n{"code": "a", "code": "b"}', "line 3: the key 'code' appears twice"),
        ('{"code": "a", "count": NaN}', "line 1: NaN is not a finite"),
        ('[{"code": "a"},\n{"code": "b"}', "line 2: the file ends inside"),
        ('[{"code": "a"}\n{"code": "b"}]', "line 2: not JSON: expected ','"),
        ('[{"code": "a"}]\n[]', "line 2: there is more"),
        ('[{"code": "a"},\n3]', "line 2: expected an object"),
        ('{"rows": []}', "line 1: none of its keys"),
        ('{"code": ' + "[" * 100_000, "line 1: nested too deeply"),
        ('code,count\n"a\nb",1\nc,0\n', "line 4: count: Input should be greater than 0"),
        ("code,count\na\n", "line 2: 1 cells"),
        ("code,count\na,1,2\n", "line 2: 3 cells"),
        ('code,count\n"a,1\nb,2\n', "line 2: not CSV"),
        ("Orders\n\ncode,count\na,0\n", "line 4: count: "),
        ("a,1\ncode,count\nb,2\n", "line 1: the header's column 'a' is not an input"),
        ("code,code\na,b\n", "line 1: .*twice"),
        ("007,2\n", "line 1: the header's column '007' is not an input"),
        ("code\na\ncode\n", "line 3: this row repeats the header"),
        ("code,count,thread_id\na,1,t\nTotal,1,\n", "line 3: .*total row"),
        ("code,cuont\na,1\n", "'cuont' is not an input"),
        ("code,request_id\na,1\nb,1\n", "line 3: line 2 has the request id '1' with other input"),
        ("code,thread_id\na,\n", "line 2: thread_id is an id"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_line(text, said):
    with pytest.raises(rows.BadRow, match=said):
        inputs(text, Model)


def test_columns_for_ids_and_metadata():
    text = "code,event,vip,price,remark\n007,e1,yes,9.5,x\n"
    columns = {"thread": "code", "request": "event", "metadata": ["vip:bool", "price"], "skip": ["remark"]}
    assert list(batch_of(text, **columns)) == [
        (2, {"code": "007", "price": 9.5}, "007", "e1", {"vip": True, "price": 9.5})
    ]


def test_request_ids_survive_editing_and_saving_again():
    a, again, b = ids("code,price\na,12.50\na,12.50\nb,3\n")
    assert len({a, again, b}) == 3
    assert ids("Price;Code\r\n3,0;b\r\n12,5;a\r\n12,5;a\r\n") == [b, a, again]
    new, *old = ids('{"code": "c"}\n{"price": 12.5, "code": "a"}\n{"code": "b", "price": 3}')
    assert old == [a, b] and new not in (a, again, b)
    assert ids("code,price\na,12.50\n", name="tuesday") != [a]


_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


class Trickle(io.StringIO):
    def read(self, size):
        return super().read(3)


@given(st.lists(_json, max_size=4), st.sampled_from([None, 1]))
def test_json_reads_the_same_wherever_the_stream_is_cut(values, indent):
    assert [row.data for row in rows.read(Trickle(json.dumps(values, indent=indent)), "", list)] == values


@given(st.lists(st.tuples(st.text('x,"\r\n é').map("v".__add__), st.text('1;"\n')), max_size=4))
def test_csv_reads_the_same_wherever_the_stream_is_cut(cells):
    file = Trickle(newline="")
    csv.writer(file).writerows([("a", "b"), *cells])
    file.seek(0)
    assert [tuple(row.data.values()) for row in rows.read(file, ".csv", list)] == cells


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"code": f"{n:02000}"} for n in range(4000)]))
    batch_of("")
    tracemalloc.start()
    with path.open() as file:
        assert sum(1 for _ in batch_of(file)) == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_an_endless_row_is_refused(monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 100_000)
    with pytest.raises(rows.BadRow, match="at most"):
        inputs('{"code": "' + "x" * 1_000_000)
