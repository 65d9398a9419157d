import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import teamster as tm

AWKWARD = "a b'c\"d $(touch made) `touch made` $HOME; * \\ %j é {other}\nend"


@pytest.mark.parametrize(
    "command",
    [
        "printf %s {value}",
        'printf %s "{value}"',
        "printf %s '{value}'",
        'printf %s "$(printf %s {value})"',
        'printf %s "$(printf %s "{value}")"',
        "# it's a comment\nprintf %s {value}",
        'printf %s "$( (true); printf %s {value})"',
        "true \\' && printf %s {value}",
        "x={value}; cat <<END | head -c -1\n$x\nEND",
    ],
)
def test_a_value_stays_text_wherever_its_name_stands(command):
    assert tm.shell(command + "\ntrue {other}", value=AWKWARD, other="no") == AWKWARD
    assert tm.shell(command.replace("{value}", "{unit[r1]}"), unit={"r1": AWKWARD}) == AWKWARD
    assert not Path("made").exists()


@settings(max_examples=25)
@given(st.text(st.characters(exclude_characters="\0\r", exclude_categories=["Cs"])))
def test_any_text_arrives_as_it_is(text):
    assert tm.shell("printf '%s|' {v} \"{v}\" '{v}'", v=text) == f"{text}|" * 3


def test_only_the_names_passed_are_replaced_and_a_list_gives_words():
    command = "x=1; printf '%s\\n' {files} {a,b} ${x} {y[0]} | awk '{print}'; true {x}"
    assert tm.shell(command, files=["one two", Path("three")], x=2) == "one two\nthree\na\nb\n1\n{y[0]}\n"


@pytest.mark.parametrize("command", ["echo oops >&2; false | cat", "echo oops >&2; false; true"])
def test_a_failure_anywhere_raises_with_the_end_of_standard_error(command):
    with pytest.raises(subprocess.CalledProcessError, match=r"status 1\.\noops") as caught:
        tm.shell(command)
    assert isinstance(caught.value, tm.TeamsterError)


def test_entries_and_attributes_are_filled():
    unit = {"r1": "a 1", "items": "key", "2": "text", 3: "number", "lanes": ["L1", "L2"], "read group": "g"}
    command = "printf '%s|' {u[r1]} {u.r1} {u['r1']} {u.items} {u[2]} {u[3]} {u.lanes} {u[lanes][-1]} {u[read group]}"
    assert tm.shell(command, u=unit) == "a 1|a 1|a 1|key|text|number|L1|L2|L2|g|"
    assert tm.shell("echo {f.parent.name}/{f.stem}.bam", f=tm.File("in/my data/x.fq")) == "my data/x.bam\n"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("command", "value", "why"),
    [
        ("echo `echo {v}`", "x", "backticks"),
        ("cat <<E\n{v}\nE", "x", "here-document"),
        ("cat <<A\nfirst\nA\ncat <<E\n{v[k]}\nE", {"k": "x"}, "here-document"),
        ("echo {v}", "\0", "NUL"),
        ("echo {v}", None, "None"),
        ("echo {v}", ["a", None], "None"),
        ("echo {v.k}", {"k": None}, "None"),
        ("echo {v}", {"k": "x"}, r"dict; write \{v\[key\]\}"),
        ("echo {v}", [{"k": "x"}], "dict"),
        ("echo {v[r2]}", {"r1": "x"}, "no 'r2'; its keys are 'r1'"),
        ("echo {v[2]}", ["x"], "list has no '2'"),
        ("echo {v.size}", "x", "str has no 'size'"),
        ("echo {v.resolve}", Path("x"), "function"),
    ],
)
def test_what_cannot_be_filled_is_refused_by_name(command, value, why):
    for run in (tm.shell, tm.mpi):
        with pytest.raises(tm.ConfigError, match=rf"\{{v.*{why}"):
            run(command, v=value)


def test_an_unused_keyword_gives_a_warning_at_the_caller():
    with pytest.warns(tm.TeamsterWarning, match=r"no placeholder for `out`.*passed for \{output\}") as caught:
        assert tm.shell("echo {output}", out="a.txt") == "{output}\n"
    assert caught[0].filename == __file__


def test_a_broken_pipe_is_explained_and_the_advice_works():
    with pytest.raises(subprocess.CalledProcessError, match=r"status 141(.|\n)*set \+o pipefail"):
        tm.shell("yes | head -1")
    assert tm.shell("set +o pipefail; yes | head -1") == "y\n"


def test_the_sites_module_command_is_at_hand(tmp_path, monkeypatch):
    (tmp_path / "init").mkdir()
    (tmp_path / "init" / "bash").write_text('module() { echo "loaded $2"; }')
    monkeypatch.setenv("MODULESHOME", str(tmp_path))
    monkeypatch.delenv("BASH_FUNC_module%%", raising=False)
    assert tm.shell("module load samtools") == "loaded samtools\n"


def test_the_start_up_file_of_module_runs_once_and_serves_commands_and_their_scripts(tmp_path, monkeypatch):
    (tmp_path / "init").mkdir()
    (tmp_path / "init" / "bash").write_text(
        f"echo >> {tmp_path}/runs\n"
        "module() {\n  printf '%s\\n' \"$2 of $SITE\"\n}\nexport -f module\n"
        f"export SITE=$WHERE AWKWARD={shlex.quote(AWKWARD)}; unset GONE"
    )
    (tmp_path / "script.sh").write_text("module load bwa")
    monkeypatch.delenv("BASH_FUNC_module%%", raising=False)
    for name, value in {"MODULESHOME": str(tmp_path), "WHERE": "here", "GONE": "still there"}.items():
        monkeypatch.setenv(name, value)
    assert tm.shell("module load samtools") == "samtools of here\n"
    assert tm.shell("bash {script}", script=tmp_path / "script.sh") == "bwa of here\n"
    assert tm.shell('printf %s "$AWKWARD${GONE-}"') == AWKWARD
    assert tm.shell("echo $LINENO") == "1\n"
    assert (tmp_path / "runs").read_text() == "\n"
    monkeypatch.setenv("WHERE", "there")
    assert tm.shell("module load samtools") == "samtools of there\n"


def test_both_streams_may_be_long_and_are_read_as_text(capsys):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        tm.shell(r"seq 50000 >&2; yes é | head -50000 || true; printf 'a\r\n\377'; printf 'b\rend' >&2; false")
    assert failure.value.stdout == "é\n" * 50000 + "a\n\ufffd"
    lines = [*map(str, range(1, 50001)), "b", "end"]
    assert (capsys.readouterr().err, failure.value.stderr) == ("\n".join(lines), "\n".join(lines[-20:]))


def test_a_failure_names_the_placeholders_that_got_no_value():
    with pytest.raises(subprocess.CalledProcessError, match=r"No value was passed for \{threads\}, \{input.r1\}\. "):
        tm.shell("false {threads} {input.r1} {threads} '{print}' ${HOME} {1} {v}", v="{text}")
