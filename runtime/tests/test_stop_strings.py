"""Stop strings in both engines, against the text of every prefix of a response without them."""

import re
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from transformers import AutoTokenizer

from galley import InputError, Session
from galley.cluster.group import WorkerGroup
from galley.run.resources import POLICY
from galley.sampler.base import SamplingParams, _continuation
from galley.sampler.engine import Changes, Request
from galley.sampler.start import start_sampler
from galley.sampler.stop_strings import StopStrings
from support.runs import small_recipe
from support.sessions import open_job

LENGTH, SAMPLES, PROMPT = 40, 12, "Say: qz"
FREE = SamplingParams(LENGTH, frozenset())


class Bench:
    def __init__(self, job, sampler, role):
        self.sampler, self.replicas = sampler, WorkerGroup(job.workers.pool, role)
        self.folder = job.source.folder
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.prompt = tuple(self.tokenizer.encode(PROMPT))
        self.free = self.sample([FREE] * SAMPLES)

    def sample(self, params):
        futures = self.sampler.loop.start(
            self.sampler.sample(self.prompt, own, seed=seed) for seed, own in enumerate(params)
        )
        return [self.replicas.pool.wait(future) for future in futures]

    def text(self, tokens):
        return self.tokenizer.decode(list(tokens))

    def expected_length(self, tokens, stop):
        texts = [self.text(tokens[:length]) for length in range(len(tokens) + 1)]
        return next((n for n, text in enumerate(texts) if any(s in text for s in stop)), None)

    def check(self, stops, max_new_tokens=(LENGTH,) * SAMPLES):
        """Samples again with these strings, and returns where each response should have stopped."""
        params = [
            replace(FREE, stop=s, max_new_tokens=n)
            for s, n in zip(stops, max_new_tokens, strict=True)
        ]
        lengths = []
        for free, found, stop in zip(self.free, self.sample(params), stops, strict=True):
            lengths.append(length := self.expected_length(free.response, stop))
            assert found.response.tolist() == free.response[:length].tolist()
            assert found.stop_reason == ("stop" if length else "length")
            assert np.abs(found.log_probs - free.log_probs[:length]).max() < 2e-5
        return lengths


@pytest.fixture(scope="module", params=["builtin", pytest.param("vllm", marks=pytest.mark.vllm)])
def bench(request, tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("stop"), request.param
    recipe = small_recipe(folder, f"rollout.engine={engine}", f"rollout.max_new_tokens={LENGTH}")
    with (
        open_job(recipe, folder / "base") as job,
        closing(start_sampler(job.workers, job.start_trainer(POLICY), recipe)) as sampler,
    ):
        sampler.wake_weights()
        sampler.load_weights(0)
        sampler.wake_cache()
        yield Bench(job, sampler, "replica" if engine == "vllm" else "rank")


def test_each_request_ends_at_the_first_of_its_own_strings(bench):
    stops = [
        (bench.text(t.response[30:33]), bench.text(t.response[n : n + 4]))
        for n, t in enumerate(bench.free)
    ]
    stops[-1] = ()
    *lengths, without = bench.check(stops)
    assert len(set(lengths)) > SAMPLES // 2
    assert without is None


def test_a_token_that_goes_past_the_string_is_kept(bench):
    stop = ("[", "ink", "m_", "sis", "yst", "use")  # inside the tokens of several characters
    lengths = bench.check([stop] * SAMPLES)
    texts = [bench.text(t.response[:n]) for t, n in zip(bench.free, lengths, strict=True) if n]
    assert sum(not text.endswith(stop) for text in texts) > 2


def test_a_character_of_several_tokens_ends_a_response_at_its_last_byte(bench):
    wide = [{c for c in bench.text(t.response) if not c.isascii()} - {"\ufffd"} for t in bench.free]
    assert sum(map(bool, bench.check([tuple(characters) for characters in wide]))) > 2


def test_the_prompt_is_no_part_of_a_match(bench):
    stops = [(PROMPT, "qz", "qz" + bench.text(t.response[:1])) for t in bench.free]
    assert bench.check(stops) == [None] * SAMPLES


def test_a_string_that_the_last_allowed_token_completes_counts_as_a_stop(bench):
    stops = [(bench.text(t.response[:6]),) for t in bench.free]
    lengths = [bench.expected_length(t.response, s) for t, s in zip(bench.free, stops, strict=True)]
    assert bench.check(stops, lengths) == lengths


def preempt_and_resume(request, worker):
    engine = worker.objects["sampler"]
    early = [
        output for new in ([request], [], [], []) for output in engine.generate(Changes(new, [], 0))
    ]
    (first,) = engine.preempt()
    (rest,) = engine.generate(Changes([_continuation(request, first)], [], float("inf")))
    if hasattr(engine, "_llm"):  # vLLM must not go on with a request that has ended here
        assert not engine._llm.llm_engine.get_num_unfinished_requests()
    return early, first, rest


def test_a_string_may_span_a_preemption(bench):
    greedy = replace(FREE, temperature=0.0)  # vLLM draws other noise for a resumed request
    tokens = bench.sample([greedy])[0].response
    params = replace(greedy, stop=(bench.text(tokens[:8]),))
    length, request = (
        bench.expected_length(tokens, params.stop),
        Request(-1, bench.prompt, params, 0, 0),
    )
    ((early, first, rest),) = bench.replicas.call(
        "preempting", partial(preempt_and_resume, request)
    )
    assert (early, first.stop_reason, rest.stop_reason) == ([], None, "stop")
    assert 0 < len(first.tokens) < length
    assert [*first.tokens, *rest.tokens] == tokens[:length].tolist()


@pytest.mark.parametrize("bench", ["builtin"], indirect=True)
@pytest.mark.parametrize(
    ("text", "padding", "stop", "ends"),
    [("ab", 9, "ab", True), ("a🙂", 0, "a🙂", True), ("€€bc", 0, "\ufffd€", False)],
    ids=["ids beyond the tokenizer", "four bytes", "half a character before the last tokens"],
)
def test_what_is_hard_to_see_in_the_last_tokens(bench, text, padding, stop, ends):
    *tokens, last = bench.tokenizer.encode(text)
    drawn = [*tokens, *[len(bench.tokenizer)] * padding, last]
    request = Request(0, bench.prompt, replace(FREE, stop=(stop,)), 0, 0)
    assert StopStrings(bench.folder).end_response(request, drawn) == ends


@pytest.mark.slow
def test_the_recipes_strings_end_the_answers_that_a_reward_gets(tmp_path):
    with Session(
        small_recipe(tmp_path, "rollout.stop=[q, z]", "rollout.max_new_tokens=99")
    ) as session:
        episodes = session.sample().episodes
    stopped = [e for e in episodes if {"q", "z"} & {*e.response}]
    assert len(stopped) > 2
    assert {episode.stop_reason for episode in stopped} == {"stop"}
    assert all(re.fullmatch("[^qz]*[qz]", episode.response) for episode in stopped)


def test_an_empty_string_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"rollout\.stop"):
        small_recipe(tmp_path, "rollout.stop=[a, '']")
