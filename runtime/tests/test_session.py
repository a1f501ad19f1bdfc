"""galley.Session, as a user's program calls it."""

import asyncio
import subprocess
import sys

import pytest
import torch

import galley
from galley import InputError, Session
from galley.ops.verify.reference import plain_model
from support.models import padded_log_probs
from support.runs import exported, small_recipe, train, without_timing


def reinforce(session):
    rollout = session.sample()
    advantages = rollout.rewards.flatten() - 0.5
    session.accumulate(rollout.samples, lambda log_probs, a: -a * log_probs.sum(), advantages)
    session.step()


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    recipe = small_recipe(tmp_path_factory.mktemp("run"), "optimizer.warmup_steps=100")
    with Session(recipe, models=["reference", "critic"]) as session:
        yield session


def test_calls_outside_run_move_the_policy_and_not_the_reference(session):
    old, step = session.sample(), session.step_number
    assert session.is_on_policy(old.samples)
    reinforce(session)
    new = session.sample()
    assert (session.step_number, session.lr) == (step + 1, pytest.approx(1e-5 * (step + 1)))
    assert session.is_on_policy(new.samples)
    assert not session.is_on_policy(old.samples)

    starting = padded_log_probs(plain_model(f"{session.recipe.run.dir}/base"), old.samples)
    reference = session.score(old.samples, "reference")
    torch.testing.assert_close(reference, starting, check_dtype=False, atol=1e-5, rtol=0)
    sums = session.reference_log_probs(old.samples)
    assert sums == pytest.approx([row.sum().item() for row in starting], abs=1e-4)
    assert (torch.cat(session.score(old.samples)) - torch.cat(reference)).abs().max() > 1e-4
    with pytest.raises(InputError, match=r"trained outside run\(\)"):
        session.run(reinforce)


def test_chosen_rows_are_sampled_anew_each_time_unless_greedily(session):
    rows = session.next_rows(2)

    def answers(**keywords):
        return [tuple(sample.response) for sample in session.sample(rows, **keywords).samples]

    assert len({*answers(), *answers()}) == 16
    assert answers(greedy=True) == answers(greedy=True)
    (episode, _) = session.sample(rows, greedy=True).episodes
    assert episode.messages[0] == {"role": "user", "content": rows[0].row["prompt"]}
    assert episode.messages[-1]["role"] == "assistant"


def test_a_loss_may_report_terms_and_train_the_critic(session):
    samples = session.sample().samples

    def loss(values, target):
        return {"loss": (values - target["goal"]).square().sum(), "values": values.sum()}

    before = torch.cat(session.score(samples, "critic"))
    sums = session.accumulate(samples, loss, [{"goal": torch.tensor(3.0)}] * 16, model="critic")
    expected = {"loss": (before - 3).square().sum().item(), "values": before.sum().item()}
    assert sums == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert session.step("critic", lr=1e-3) > 0
    assert torch.cat(session.score(samples, "critic")).mean() > before.mean()


class Scaled(galley.Loss):
    """Is not a dataclass, as a user's class may not be."""

    def __init__(self, targets, scale=1.0, result=lambda total: {"loss": total}):
        super().__init__(targets)
        self.scale, self.result = scale, result

    def __call__(self, batch):
        return self.result(self.scale * batch.outputs.sum())


class Triples(Scaled):
    unit = 3


def test_a_loss_class_keeps_its_arguments(session):
    samples = session.sample().samples
    sums = session.accumulate(samples, Scaled([None] * 16, scale=5.0))
    assert sums["loss"] == pytest.approx(5 * torch.cat(session.score(samples)).sum().item())
    session.step(lr=0)


def test_a_failed_accumulate_leaves_no_gradient_behind(tmp_path):
    def loss(log_probs, divisor):
        return log_probs.sum() * (1 / divisor)

    with Session(small_recipe(tmp_path, "trainer.tokens_per_microbatch=32")) as session:
        samples = session.sample().samples
        session.accumulate(samples, loss, [1] * 16)
        clean = session.step(lr=0)
        for place in (0, 15):  # one of these comes after other micro-batches
            with pytest.raises(ZeroDivisionError):
                session.accumulate(samples, loss, [int(n != place) for n in range(16)])
            session.accumulate(samples, loss, [1] * 16)
            assert session.step(lr=0) == clean


@pytest.mark.parametrize(
    "groups", [[2, 3], (-2, -1), [False, False, True, True], torch.arange(4) > 1, range(2, 4)]
)
def test_groups_are_selected_by_number_or_by_mask(groups, session):
    rollout = session.sample()
    assert rollout.select(groups).samples == rollout.samples[8:]
    assert not rollout.select([]).samples


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, x: s.accumulate(x, Scaled(x, result=lambda _: {})), "one named 'loss'"),
        (lambda s, x: s.accumulate(x, Scaled(x, scale=s)), "cannot be pickled"),
        (lambda s, x: s.accumulate(x, Triples(x)), "3 at a time, and there are 16"),
        (lambda s, x: s.sample().select([4]), "has 4 groups"),
        (lambda s, x: s.sample().select([True]), "has 4 groups"),
        (lambda s, x: s.accumulate(x, lambda p, _: p), "a tensor of one number"),
        (lambda s, x: s.accumulate(x, lambda p, _: p.detach().sum()), "depends on log_probs"),
        (lambda s, x: s.accumulate(x, lambda p, _: {"kl": p.sum()}), "one named 'loss'"),
        (lambda s, x: s.accumulate(x, lambda p, _: p.sum() * s.lr), "cannot be pickled"),
        (lambda s, x: s.accumulate(x, lambda p, _: p.sum(), [1, 2]), "2 targets for 16 samples"),
        (lambda s, x: s.accumulate(x, "ppo"), "A loss is a function"),
        (lambda s, x: s.accumulate(x, min, model="reference"), "The reference is frozen"),
        (lambda s, x: s.score(x, "polcy"), "Did you mean 'policy'"),
        (lambda s, x: s.score(["some text"]), "a list of samples"),
        (lambda s, x: s.sample([]), "no rows"),
        (lambda s, x: s.sample([{"prompt": "Hello"}]), r"from next_rows\(\)"),
    ],
)
def test_a_wrong_call_is_explained(session, call, message):
    with pytest.raises(InputError, match=message):
        call(session, session.sample().samples)


@pytest.mark.parametrize(
    ("train_step", "message"),
    [
        (lambda s: s.accumulate(s.sample().samples, lambda p, _: p.sum()), r"Call session.step"),
        (lambda s: {"words": "many"}, "one number, not 'words'"),
        (lambda s: 0.5, "a dict of metrics or None"),
        (lambda s: s.score([], "reference"), r"Pass models=\['reference'\]"),
    ],
)
def test_a_wrong_step_is_explained(train_step, message, tmp_path):
    with Session(small_recipe(tmp_path)) as session, pytest.raises(InputError, match=message):
        session.run(train_step)


def test_a_peek_and_a_crash_in_a_notebook_do_not_change_the_run(tmp_path):
    keys, crashes = ["checkpoint.every=1"], [ZeroDivisionError()]

    def crashing(session):
        reinforce(session)
        if session.step_number == 2 and crashes:
            raise crashes.pop()

    async def cell():  # a notebook's cells run inside an event loop
        session = Session(small_recipe(tmp_path / "notebook", *keys))
        session.sample()
        with pytest.raises(ZeroDivisionError):
            session.run(crashing)
        result = session.run(crashing)
        assert session.step_number == 4
        session.close()
        with pytest.raises(InputError, match="closed"):
            session.sample()
        return result

    result = asyncio.run(cell())
    with Session(small_recipe(tmp_path / "plain", *keys)) as session:
        plain = session.run(reinforce)
    torch.testing.assert_close(exported(result), exported(plain), rtol=0, atol=0)
    assert without_timing(result.metrics) == without_timing(plain.metrics)


def test_a_run_folder_holds_one_algorithm(tmp_path):
    with Session(small_recipe(tmp_path, "run.steps=1")) as session:
        result = session.run(reinforce, lambda session: {"steps_done": session.step_number})
        with pytest.raises(InputError, match="a Session there is still open"):
            train(tmp_path)
    assert [line["val/steps_done"] for line in result.metrics] == [0, 1]
    with pytest.raises(InputError, match=r"run of the algorithm 'reinforce'.*the recipe's"):
        train(tmp_path)
    with (
        Session(small_recipe(tmp_path), models=["critic"]) as session,
        pytest.raises(InputError, match="holds no critic"),
    ):
        session.run(reinforce)


def test_a_users_grpo_is_not_the_built_in_one_and_logs_its_own_rate(tmp_path):
    def grpo(session):
        session.step(lr=5e-7)

    with Session(small_recipe(tmp_path, "run.steps=1")) as session:
        assert session.run(grpo).metrics[-1]["train/lr"] == 5e-7
    with pytest.raises(InputError, match="run of the algorithm 'grpo'"):
        train(tmp_path)


def test_samples_from_before_a_crash_are_not_on_policy_after_it(tmp_path):
    kept = []

    def crashing(session):
        kept.append(session.sample().samples)
        reinforce(session)
        if len(kept) == 2:
            raise ZeroDivisionError

    with Session(small_recipe(tmp_path, "checkpoint.every=1")) as session:
        with pytest.raises(ZeroDivisionError):
            session.run(lambda session: (reinforce(session), crashing(session))[1])
        for _ in range(4):
            assert not any(map(session.is_on_policy, kept))
            reinforce(session)


UNCLOSED = """
import functools, sys, galley

@functools.cache
def scale():
    return 2

session = galley.Session(galley.load_recipe("qwen3/tiny-sft", sys.argv[1:]))
samples = [sample for row in session.next_rows(2) for sample in row.samples]
print(session.accumulate(samples, lambda log_probs, _: log_probs.exp().sum() * scale()))
"""


@pytest.mark.slow
def test_a_script_with_a_cached_helper_and_no_close_ends_quietly(tmp_path):
    command = [sys.executable, "-c", UNCLOSED, f"run.dir={tmp_path}", "cluster.devices_per_node=2"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    assert "'loss'" in ended.stdout
    assert "Traceback" not in ended.stderr


def test_a_recipe_without_rollouts_has_rows_and_no_sampler(tmp_path):
    with Session(galley.load_recipe("qwen3/tiny-dpo", [f"run.dir={tmp_path}"])) as session:
        assert [len(row.samples) for row in session.next_rows(3)] == [2, 2, 2]
        with pytest.raises(InputError, match="no sampler"):
            session.sample()
