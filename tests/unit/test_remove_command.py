"""The orders that `tokenroom remove` sends."""

import pytest
from typer.testing import CliRunner

from tokenroom import ForbiddenError
from tokenroom_cli.commands.operator import app


def remove(*words):
    return CliRunner().invoke(app, ["remove", *words])


@pytest.mark.parametrize(
    ("words", "sent"),
    [
        (["a"], [("a", None)]),
        (["--source", "hf:org/repo"], [(None, "hf:org/repo")]),
        ([], []),
        (["a", "--source", "b.gguf"], []),
    ],
)
def test_remove_takes_a_word_or_a_source(monkeypatch, words, sent):
    orders = []
    monkeypatch.setattr(
        "tokenroom_cli.actions.orders.give_order", lambda *given: orders.append(given[-1])
    )
    assert remove(*words).exit_code == (0 if sent else 2)
    assert [(order.model, order.source) for order in orders] == sent


def test_the_first_releases_refusal_of_a_source_is_explained(monkeypatch):
    def refuse(*_):
        raise ForbiddenError("'' is outside the box's model folder. Put the file into /models.")

    monkeypatch.setattr("tokenroom_cli.actions.orders.give_order", refuse)
    assert "does not know --source" in str(remove("--source", "hf:org/repo").exception)
