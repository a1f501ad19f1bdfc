import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from support.models import save_model

    return save_model(tmp_path_factory.mktemp("checkpoint"))
