from contextlib import contextmanager
from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from support.models import save_model

    return save_model(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def under(tmp_path_factory):
    """Returns a function from a chat template to a `Chat` under it."""
    from support.chat import Chat

    return cache(lambda template: Chat(tmp_path_factory.mktemp("chat"), template))


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Opens a session on a model whose turns are these texts."""
    from support.agents import agent_recipe, rigged_model
    from support.sessions import open_session

    monkeypatch.setenv("AGENT_TEST_FOLDER", str(tmp_path))

    @contextmanager
    def session(texts, *keys):
        recipe = agent_recipe(rigged_model(tmp_path / "model", *texts), tmp_path / "run", *keys)
        with open_session(recipe, tmp_path) as opened:
            yield opened

    return session
