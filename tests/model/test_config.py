import pytest

import teamster as tm
from teamster.model.config import load_config
from teamster.model.resources import request_of

from support import write

pytestmark = pytest.mark.quick

CLEAN = """\
backend = "slurm"
max_jobs = 10
[defaults]
memory = "1GB"
[pools.cpu]
queue = "cpu"
memory = "16GB"
walltime = "04:00:00"
setup = ["module load café"]
"""


def settings(folder):
    config = load_config(folder)
    return config.backend, config.max_jobs, config.defaults, config.pools


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.rstrip().encode(),
        CLEAN.replace("16GB", "16 gb").replace('"slurm"', '"Slurm "').encode(),
        CLEAN.replace('"04:00:00"', "04:00:00").encode(),
        CLEAN.replace('["module load café"]', '"module load café"').encode(),
    ],
    ids=["crlf", "byte-order mark", "no last newline", "case and spaces", "unquoted time", "one line for a list"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    file = write(tmp_path / "teamster.toml", CLEAN)
    clean = settings(tmp_path)
    assert clean[3]["cpu"].memory == 16 * 2**30 and clean[3]["cpu"].walltime == 4 * 3600
    file.write_bytes(saved)
    assert settings(tmp_path) == clean


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[pools.cpu]\nmemroy = "1GB"', ["[pools.cpu]", "'memroy'", "did you mean 'memory'?"]),
        ('[pools.cpu]\npartition = "a"', ["did you mean 'queue'?"]),
        ("[pool.cpu]\ncores = 1", ["'pool'", "did you mean 'pools'?"]),
        ('[defaults]\nwalltime = "1h"', ["[defaults]", "did you mean 'duration'?"]),
        ('backend = "slrum"', ["backend", "did you mean 'slurm'?"]),
        ('[pools.cpu]\ncores = "8"', ["cores", "without quotes"]),
        ("[pools.cpu]\ncores = 0", ["cores", "the least is 1"]),
        ("[pools.cpu]\nmemory = 16", ["memory", '"16GB"']),
        ('[pools.cpu]\nwalltime = "01:30"', ["walltime", "ambiguous"]),
        ("[pools.cpu]\nmemory = 16GB", ["line 2", "memory = 16GB", "quotes"]),
        ("backend = \u201cslurm\u201d", ["line 1", "straight quotes"]),
        ('[pools.cpu]\nqueue = "a\\nb"', ["queue", "line break"]),
        ("[pools]\ncores = 8", ["not a pool", "[pools.cpu]"]),
        ("[pools.driver]", ["'driver'", "choose another"]),
        ('[pools.cpu]\nmemory = "1G"\nmax_memory = "2G"', ["max_memory", "keep one"]),
        ("[site]\ncoers = 1", ["[site]", "did you mean 'cores'?"]),
        ("#" * 2**21, ["larger than 1MB"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_one_message_with_the_file_the_key_and_the_remedy(tmp_path, text, expected):
    file = write(tmp_path / "teamster.toml", text)
    with pytest.raises(tm.ConfigError) as caught:
        tm.Cluster()
    for part in (str(file), *expected):
        assert part in str(caught.value)
    assert not (tmp_path / ".teamster").exists()


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "teamster.toml").write_bytes(CLEAN.encode("utf-16"))
    with pytest.raises(tm.ConfigError, match="not UTF-8"):
        load_config(tmp_path)


def test_arguments_win_over_the_environment_and_that_over_a_file_above(tmp_path, monkeypatch):
    write(tmp_path / "teamster.toml", 'directory = "scratch"\n' + CLEAN + '[site]\nstart_timeout = "1m"')
    below = tmp_path / "a" / "b"
    assert (load_config(below).backend, load_config(below).directory) == ("slurm", tmp_path / "scratch")
    monkeypatch.setenv("TEAMSTER_BACKEND", "local")
    assert (load_config(below).backend, load_config(below).site) == ("local", {})
    config = load_config(below, {"backend": "pbs", "defaults": {"cores": 2}, "max_jobs": None})
    assert (config.backend, config.max_jobs, config.defaults) == ("pbs", 10, {"memory": 2**30, "cores": 2})


def test_overriding_the_backend_and_back_keeps_the_files_site(tmp_path, monkeypatch):
    write(tmp_path / "teamster.toml", CLEAN + '[site]\nstart_timeout = "1m"')
    monkeypatch.setenv("TEAMSTER_BACKEND", "local")
    assert load_config(tmp_path, {"backend": "slurm"}).site == {"start_timeout": "1m"}


def test_a_decorated_function_stays_itself():
    def double(x):
        return 2 * x

    assert tm.task(memory="1GB")(tm.task(cores=2, memory="2GB")(double)) is double
    assert request_of(double) == {"cores": 2, "memory": 2**30}
    assert tm.task(cores=2)(len)("abc") == 3
    with pytest.raises(tm.ConfigError, match="did you mean 'gpus'"):
        tm.task(gpu=1)


def test_a_setting_of_pools_or_tasks_at_the_top_level_is_told_where_it_belongs():
    with pytest.raises(tm.ConfigError, match=r"'memory' at the top level; set it for a pool.*or for tasks"):
        tm.Cluster(memory="8GB")


@pytest.mark.parametrize("name", ["two\nlines", "caf\udce9"], ids=["line break", "latin-1"])
def test_a_folder_that_cannot_work_is_refused_by_name(tmp_path, name):
    with pytest.raises(tm.ConfigError, match=r"(lines|udce9)' holds a line break or is not UTF-8"):
        load_config(tmp_path / name)
