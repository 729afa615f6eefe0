from cssl_jax.cli import tables


def test_columns_line_up_and_a_users_text_stays_as_it_is():
    rows = [["", "n"], ["猫猫", "1"], ["[red]:cat:", "12"], ["x" * 300, "1234567"]]
    assert tables.lines(rows[:3]) == [
        " " * 19 + "n",
        "  猫猫" + " " * 13 + "1",
        "  [red]:cat:      12",
    ]
    assert tables.lines(rows)[3] == f"  {'x' * 300}  1234567"
