import pytest
from IPython.core.error import UsageError

from gpunb._ipython import commands


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"command": "status"}),
        ("  WATCH   --Static ", {"command": "watch", "static": True}),
        ("auto ON  # it's handy", {"command": "auto", "switch": "on"}),
        ("plot -o 'My Run #2.png'\r", {"command": "plot", "output": "My Run #2.png"}),
        ("plot --output=Run#2.PNG", {"command": "plot", "output": "Run#2.PNG"}),
    ],
)
def test_lines_as_people_type_them(line, expected):
    assert vars(commands.parse(line)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wach", "unknown subcommand 'wach'. Did you mean `watch`?"),
        ("--gc", "Did you mean `gc`?"),
        ("zzzzz", "See `%gpumem --help`"),
        ("watch --statc", "unknown flag '--statc'. Did you mean `--static`?"),
        ("watch static", "Did you mean `--static`?"),
        ("auto maybe", "invalid choice: 'maybe'"),
        ("plot -o", "expected one argument"),
        ("plot -o 'open", "no closing quotation"),
    ],
)
def test_a_mistake_gets_one_line_with_the_nearest_match(line, message):
    with pytest.raises(UsageError) as error:
        commands.parse(line)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("command", commands._parsers())
def test_every_subcommand_has_help(command, capsys):
    with pytest.raises(commands.HelpShown):
        commands.parse(f"{command} --help")
    assert capsys.readouterr().out.startswith(f"usage: %gpumem {command}".replace(" help", ""))


@pytest.mark.parametrize("line", ["who", "'open # it's"])
def test_the_cell_magic_takes_no_arguments(line):
    with pytest.raises(UsageError, match="takes no arguments"):
        commands.parse_cell_line(line)
