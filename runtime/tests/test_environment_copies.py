"""The copy of an environment that a reward gets."""

from galley.rewards.agent_result import EnvironmentCopy, copy_environment


class Container:
    closed = 0

    def __del__(self):
        Container.closed += 1


def test_a_rewards_copy_of_an_environment_frees_nothing():
    environment = Container()
    environment.others = [Container()]
    copy = EnvironmentCopy("", copy_environment(environment)).load()
    assert {type(each) for each in (copy, *copy.others)} == {Container}
    del copy
    assert Container.closed == 0
    del environment
    assert Container.closed == 2


def test_a_copy_has_inherited_slots_and_skips_a_local_classs_finaliser(tmp_path):
    class Local:
        __slots__ = ("secret",)

        def __del__(self):
            (tmp_path / "freed").touch()

    class Game(Local):
        __slots__ = ("part",)

    environment = Game()
    environment.secret, environment.part = 7, Local()
    copy = EnvironmentCopy("", copy_environment(environment)).load()
    assert (copy.secret, type(copy.part)) == (7, Local)
    del copy
    assert not (tmp_path / "freed").exists()
