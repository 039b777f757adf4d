from pathlib import Path

import pytest
from helpers import scalars

import d4pg
from d4pg.storage.tables import Table, read_rows
from d4pg.training.logs import EventLog


@pytest.mark.parametrize("text", ["\ufeffenv_steps,x\r\n1,0.5\r\n\r\n", "env_steps,x\n1,0.5\n2"])
def test_a_table_as_a_spreadsheet_or_a_crash_leaves_it(text):
    Path("a.csv").write_text(text, newline="")
    Table(Path("a.csv"), ["env_steps"], keep_until=5).append([{"env_steps": 3, "new, odd": 1}])
    assert list(read_rows(Path("a.csv"))) == [{"env_steps": 1, "x": 0.5}, {"env_steps": 3, "new, odd": 1}]


@pytest.mark.parametrize(
    "text",
    [
        "env_steps;x\n1;0,5\n",
        'env_steps,x\n1,2\n"1,000",3\n',
        "env_steps,x\n1\n2,3\n",
        "env_steps,mean_return\n1,1,5\n",
    ],
)
def test_a_table_that_cannot_be_read_is_refused_and_left_alone(text):
    Path("a.csv").write_text(text)
    with pytest.raises(d4pg.Refusal, match="Restore the file"):
        Table(Path("a.csv"), ["env_steps"], keep_until=5)
    assert Path("a.csv").read_text() == text


@pytest.mark.parametrize("key", ["a;b;c;d;e\t", "level\r", "a\r\nb", "a\nb", 'a"b', "a\0b", "a\u2028b", "\udce9"])
def test_a_users_key_stays_one_column_across_a_resume(key):
    name = key.replace("\r", r"\r").replace("\udce9", r"\udce9")
    for step in (1, 2):
        Table(Path("a.csv"), ["env_steps"], keep_until=5).append([{"env_steps": step, key: 2, "flow": 3}])
        EventLog(Path("events"), keep_until=5).write(step, {key: 2})
    assert scalars("events", name) == [(1, 2), (2, 2)]
    assert list(read_rows(Path("a.csv"))) == [{"env_steps": n, name: 2, "flow": 3} for n in (1, 2)]
