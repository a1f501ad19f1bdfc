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
